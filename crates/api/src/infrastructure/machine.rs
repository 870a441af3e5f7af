//! The fields that every machine kind has.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::availability::Failover;
use crate::change::{DeletionPolicy, HotPlug, MachinePolicy, PendingChange, Sizes};
use crate::cold_migration::{KeptHardware, MigrationOrder, MigrationReport, Step};
use crate::common::{
    Address, Architecture, Firmware, GuestAgent, Initialization, KeyRef, Labels, NameRef,
    OnGuestShutdown, OsFamily, PowerState, ReadySignal, is_default,
};
use crate::condition::{Conditions, Reason};
use crate::moving::{MoveReport, MoveTarget};
use crate::provider::ProviderRef;
use crate::source::MachineSource;
use crate::ssh_keys::MachineSshKeys;
use crate::volume::MachineVolume;
use crate::{schema, user_data};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::rule(
    "!has(self.userData) || !has(self.userDataSecretRef)",
    "set userData or userDataSecretRef, not both",
))]
pub struct MachineSettings {
    /// The Provider that runs the VM. For Cluster API's machines, the controller sets it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub provider_ref: ProviderRef,
    /// For Cluster API's machines: a VMImage, in place of the backend's own name for the image. It also gives `architecture`, `osFamily` and `guestAgent`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_ref: Option<NameRef>,
    /// For Cluster API's machines: the storage class of the disks that name no storage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub storage_class: Option<String>,
    /// Written by the provider before the first power-on. Once it is set, the VM is never made again.
    #[serde(default, rename = "providerID", skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub provider_id: Option<String>,
    /// The failure domain that the VM was placed in. In a template, the one for Machines that name none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub failure_domain: Option<String>,
    /// Memory in MiB.
    #[serde(rename = "memoryMiB")]
    #[schemars(range(min = 128, max = 4_194_304))]
    pub memory_mib: u32,
    /// How the VM boots.
    #[serde(default)]
    pub firmware: Firmware,
    /// Gives the VM a TPM 2.0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tpm_enabled: bool,
    /// The power state to keep the VM in.
    #[serde(default)]
    pub desired_power_state: PowerState,
    /// Whether a VM that stops by itself is started again. Unset means `Restart`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_guest_shutdown: OnGuestShutdown,
    /// What makes the guest ready, as in a VMImage. Unset means `Agent`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ready_signal: ReadySignal,
    /// The guest's CPU architecture. By default, the host's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub architecture: Option<Architecture>,
    /// The guest's family, which chooses the clock and the default devices.
    #[serde(default)]
    pub os_family: OsFamily,
    /// What reads user data in the guest.
    #[serde(default)]
    pub guest_agent: GuestAgent,
    /// User data that is not secret. Placeholders are not replaced here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = user_data::LIMIT))]
    pub user_data: Option<String>,
    /// A Secret in this namespace that holds the user data. The default key is `user-data`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user_data_secret_ref: Option<KeyRef>,
    /// Leaves that Secret's data on the backend, for a guest that reads it at each boot. By default it is removed once the guest has read it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retain_user_data: bool,
    /// How edits and drift reach the VM.
    #[serde(default, skip_serializing_if = "is_default")]
    pub update_policy: MachinePolicy,
    /// For a machine with no VirtualMachine: `Retain` has deletion take our mark off the VM and leave it as it is. Unset means `Delete`, but `Retain` for an adopted VM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deletion_policy: Option<DeletionPolicy>,
    /// The backend's id of a VM to take over, as in a VirtualMachine's `adopt.id`. No VM is then made.
    #[serde(default, rename = "adoptID", skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub adopt_id: Option<String>,
    /// The snapshot or the backup that the VM's disks are copied from, in place of the image. Written by the controller.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<MachineSource>,
    /// The VMVolumes to attach.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), transform = schema::keyed_by(&["name"]))]
    pub volumes: Vec<MachineVolume>,
    /// If set, the hypervisor restarts the VM after its host fails.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub high_availability: Option<Failover>,
    /// Where the VM is to go. Written by the controller.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub move_to: Option<MoveTarget>,
    /// The VM's part in a VirtualMachineMigration. Written by the controller.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub migration: Option<MigrationOrder>,
    /// The SSH keys that the guest is to have. Written by the controller.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ssh_keys: Option<MachineSshKeys>,
    /// While it is set, the VM boots from an ISO. Setting it or removing it restarts the VM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rescue: Option<MachineRescue>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineRescue {
    /// The ISO's volume on libvirt. Elsewhere, the template that has it in a CD drive.
    #[schemars(length(min = 1, max = 1024))]
    pub image: String,
    /// The VMImage that `image` stands for.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub image_name: String,
    /// Where it does so.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 256))]
    pub failure_domain: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineStatus {
    /// The guest's addresses, in the order of its interfaces.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<Address>,
    /// What the spec asked for when each field last agreed with the VM. It tells an edit from drift.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    #[schemars(extend("maxProperties" = 512))]
    pub baseline: Labels,
    /// The `banlieue.io/claim-id` of the claim that the VM's mark on the backend names.
    #[serde(default, rename = "claimID", skip_serializing_if = "Option::is_none")]
    pub claim_id: Option<String>,
    /// The id in the mark of the VM to adopt, if an earlier object of this name made that.
    #[serde(default, rename = "earlierID", skip_serializing_if = "Option::is_none")]
    pub earlier_id: Option<String>,
    /// Where the VM was found, when the Provider that the spec names does not have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub found_on: Option<FoundOn>,
    /// The snapshots that banlieue took of the VM and that have no VirtualMachineSnapshot, by their names on the backend.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unclaimed_snapshots: Vec<String>,
    /// Whether the guest has given the `installed` marker.
    #[serde(default, skip_serializing_if = "is_default")]
    pub guest_installed: bool,
    /// The size that the hypervisor has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardware: Option<Sizes>,
    /// What the VM can take while it runs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hot_plug: HotPlug,
    /// The last value of the annotation `banlieue.io/restart` after which the VM has run again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restarted: Option<String>,
    /// The last move.
    #[serde(default, rename = "move", skip_serializing_if = "Option::is_none")]
    pub last_move: Option<MoveReport>,
    /// How the VM stands in a VirtualMachineMigration.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub migration: Option<MigrationReport>,
    /// The host's devices that the VM has, which no other backend can give it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub host_devices: Vec<String>,
    /// Where the VM differs from its spec.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pending_changes: Vec<PendingChange>,
    /// `Ready`, `GuestReady`, `Synced`, `RestartRequired`, `HighlyAvailable`, `Firewalled`, `UserDataRemoved`, `Paused`, `BootstrapDataReady`, `AddressesHeld` and `Migrating`.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The failure domain that the VM was found in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure_domain: Option<String>,
    /// Whether the VM has been made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub initialization: Option<Initialization>,
    /// The `metadata.generation` that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The power state last seen on the backend.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_power_state: Option<PowerState>,
    /// What `Ready` says, in the terms that the controller acts on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<MachineState>,
    /// Whether the VM has the TPM that was asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tpm_attached: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FoundOn {
    /// The Provider that has the VM, in the namespace of the one in the spec.
    pub provider_name: String,
    /// The failure domain there.
    pub failure_domain: String,
}

/// Whoever sets a machine's `Ready` condition sets this too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MachineState {
    Ready,
    Pending,
    Provisioning,
    Restoring,
    Deleting,
    OutOfCapacity,
    HeldByAnotherCluster,
    AlreadyClaimed,
    BackendMissing,
    BackendUnreachable,
    Paused,
    // The provider has not asked the backend, because a record or its Provider cannot be used.
    Unobserved,
    GuestShutDown,
    Stopped,
    ProviderNotAlive,
    // Not ready for a cause that no decision depends on.
    NotReady,
}

impl From<Reason> for MachineState {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::Reconciled => Self::Ready,
            Reason::Pending => Self::Pending,
            Reason::Provisioning => Self::Provisioning,
            Reason::Restoring => Self::Restoring,
            Reason::Deleting => Self::Deleting,
            Reason::OutOfCapacity => Self::OutOfCapacity,
            Reason::HeldByAnotherCluster => Self::HeldByAnotherCluster,
            Reason::AlreadyClaimed => Self::AlreadyClaimed,
            Reason::BackendMissing => Self::BackendMissing,
            Reason::ConnectFailed | Reason::Unauthorized => Self::BackendUnreachable,
            Reason::Paused => Self::Paused,
            Reason::RecordInvalid
            | Reason::SecretMissing
            | Reason::SecretInvalid
            | Reason::ProviderNotFound
            | Reason::ProviderClassNotFound => Self::Unobserved,
            Reason::GuestShutDown => Self::GuestShutDown,
            Reason::Stopped => Self::Stopped,
            Reason::ProviderNotAlive => Self::ProviderNotAlive,
            _ => Self::NotReady,
        }
    }
}

impl MachineSettings {
    /// For a VM that has come from another backend.
    pub fn kept_hardware(&self) -> Option<&KeptHardware> {
        self.source.as_ref()?.migrated.as_ref()
    }

    /// Such an image has the drivers of every hypervisor's own disk controller.
    pub fn is_of_cloud_image(&self) -> bool {
        self.os_family == OsFamily::Linux
            && self.guest_agent == GuestAgent::CloudInit
            && self.adopt_id.is_none()
    }

    /// The migration that is to create the VM.
    pub fn arrival(&self) -> Option<&MigrationOrder> {
        self.migration.as_ref().filter(|order| order.step == Step::Arrive)
    }
}

impl MachineStatus {
    pub fn move_of(&self, id: &str) -> Option<&MoveReport> {
        self.last_move.as_ref().filter(|report| report.id == id)
    }
}
