//! Why a failure domain does not fit.

use banlieue_api::common::{Architecture, Firmware};
use banlieue_api::condition::Reason;
use banlieue_api::names::feature;

/// In the order that the rules are tried, so a later rejection means that the domain came closer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rejection<'a> {
    AlreadyThere,
    OtherBackend,
    AwayFromSource,
    AwayFromBackup,
    OtherProvider,
    AwayFromDisks,
    OutsideCluster,
    ProviderNotSelected,
    EarlierVmOn(&'a str),
    Cordoned,
    Draining,
    ProviderPaused,
    ProviderDeleted,
    Unreachable,
    Offline,
    NotReporting,
    InMaintenance,
    PrivilegesMissing,
    DomainNotSelected,
    NotSelectedByMachine,
    VolumeOutOfReach(&'a str),
    BackendReference(&'a str),
    StorageClassMissing(&'a str),
    NetworkClassMissing(&'a str),
    NoImageSource { class: &'a str, image: &'a str },
    ImageNotReady(&'a str),
    Architecture(Architecture),
    FeatureMissing(&'a str),
    SecurityGroupMissing(&'a str),
    FirmwareMissing(Firmware),
    SecureBootMissing,
    TpmMissing,
    Refused,
    AddressTaken { address: &'a str, class: &'a str },
    AntiAffinityKeyMissing(&'a str),
    SpreadKeyMissing(&'a str),
    AntiAffinity(&'a str),
    Spread(&'a str),
    Memory,
    Cpus,
    CpusPerVm(u32),
    Storage(&'a str),
}

impl Rejection<'_> {
    pub fn reason(self) -> Reason {
        use Rejection::*;
        match self {
            AlreadyThere | AwayFromSource | AwayFromBackup | OtherBackend | OtherProvider
            | OutsideCluster | ProviderNotSelected => Reason::NoProviderMatched,
            EarlierVmOn(_) => Reason::IdentityConflict,
            Cordoned | Draining | ProviderPaused | ProviderDeleted | InMaintenance
            | PrivilegesMissing => Reason::ProviderUnschedulable,
            Unreachable | Offline | NotReporting => Reason::ProviderNotAlive,
            DomainNotSelected
            | NotSelectedByMachine
            | BackendReference(_)
            | StorageClassMissing(_)
            | NetworkClassMissing(_)
            | Architecture(_)
            | SecurityGroupMissing(_)
            | FeatureMissing(_) => Reason::NoFailureDomainMatched,
            AwayFromDisks | VolumeOutOfReach(_) => Reason::VolumeOutOfReach,
            NoImageSource { .. } | ImageNotReady(_) => Reason::ImageNotReady,
            FirmwareMissing(_) | SecureBootMissing => Reason::FirmwareUnsupported,
            TpmMissing => Reason::TpmUnsupported,
            AddressTaken { .. } => Reason::DuplicateAddress,
            AntiAffinityKeyMissing(_) | AntiAffinity(_) => Reason::AntiAffinityUnsatisfied,
            SpreadKeyMissing(_) | Spread(_) => Reason::TopologySpreadUnsatisfied,
            Refused | Memory | Cpus | CpusPerVm(_) | Storage(_) => Reason::InsufficientCapacity,
        }
    }

    /// The words that follow a count of failure domains, as in "3 are cordoned".
    pub fn describe(self, count: usize) -> String {
        use Rejection::*;
        let verb = |one, several| if count == 1 { one } else { several };
        let (are, have) = (verb("is", "are"), verb("has", "have"));
        let (lack, do_not) = (verb("lacks", "lack"), verb("does not", "do not"));
        match self {
            ProviderNotSelected => format!("{do_not} match providerSelector"),
            EarlierVmOn(name) => {
                format!("{are} not on Provider {name}, which holds an earlier VM of this name")
            }
            OutsideCluster => format!("{are} on a Provider that the cluster does not use"),
            NotSelectedByMachine => format!("{are} not the Machine's, or not for its role"),
            AlreadyThere => format!("{are} where the VM is"),
            AwayFromSource => {
                format!("{are} not where the source is, which is where a clone begins")
            }
            AwayFromBackup => format!(
                "{are} not of a Provider that has the backup's VMBackupLocation and its backend"
            ),
            AwayFromDisks => format!("{do_not} share the VM's storage"),
            OtherBackend => format!("{are} on another backend"),
            OtherProvider => {
                format!("{are} on another Provider, to which this backend cannot migrate a VM")
            }
            BackendReference(field) => format!(
                "{are} on a shared Provider, which takes only classes and imageRef, and not {field}"
            ),
            AddressTaken { address, class } => {
                format!("{have} another VM with the address {address} on network class {class}")
            }
            Cordoned => format!("{are} cordoned"),
            Draining => format!("{are} being drained"),
            ProviderPaused => format!("{have} a paused Provider"),
            ProviderDeleted => format!("{have} a Provider that is being deleted"),
            Unreachable => format!("{are} unreachable"),
            Offline => format!("{are} offline"),
            NotReporting => format!("{have} stopped reporting statistics"),
            InMaintenance => format!("{are} in maintenance"),
            PrivilegesMissing => format!("{have} a Provider that lacks privileges"),
            DomainNotSelected => format!("{do_not} match failureDomainSelector"),
            StorageClassMissing(name) => format!("{lack} storage class {name}"),
            NetworkClassMissing(name) => format!("{lack} network class {name}"),
            NoImageSource { class, image } => {
                format!("{have} no source for class {class} in image {image}")
            }
            ImageNotReady(name) => format!("{do_not} have image {name} ready"),
            Architecture(name) => format!("cannot run {name} guests"),
            FeatureMissing(name) => format!("{lack} feature {name}"),
            SecurityGroupMissing(name) => format!("cannot enforce security group {name}"),
            VolumeOutOfReach(name) => format!("cannot reach volume {name}"),
            FirmwareMissing(name) => format!("{lack} firmware {name}"),
            SecureBootMissing => format!("{lack} feature {}", feature::SECURE_BOOT),
            TpmMissing => format!("{lack} feature {}", feature::TPM),
            Refused => format!("{have} refused this VM for lack of room"),
            AntiAffinityKeyMissing(key) | SpreadKeyMissing(key) => {
                format!("{lack} the topology label {key}")
            }
            AntiAffinity(key) => format!("{} anti-affinity on {key}", verb("breaks", "break")),
            Spread(key) => format!("would exceed maxSkew on {key}"),
            Memory => format!("{have} too little memory"),
            Cpus => format!("{have} too few CPUs"),
            CpusPerVm(count) => format!("cannot give one VM {count} CPUs"),
            Storage(name) => format!("{have} too little space in storage class {name}"),
        }
    }
}
