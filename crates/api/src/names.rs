//! Labels, annotations, finalizers and other well-known names.

/// The label keys.
pub mod label {
    /// On a machine, a hook's Job or a rendered Secret, its VirtualMachine's name, and on an IPAddressClaim its
    /// claimant's. It is shortened to fit.
    pub const OWNED_BY: &str = "banlieue.io/owned-by";
    /// On a hook's Job and its pods: `post-create` or `pre-delete`.
    pub const HOOK: &str = "banlieue.io/hook";
    /// On a Secret with user data that the controller has put beside a shared Provider: the namespace
    /// of the machine that it is for.
    pub const TENANT: &str = "banlieue.io/tenant";
    /// On a VM that a pool made: the pool's name, shortened to fit.
    pub const POOL: &str = "banlieue.io/pool";
    pub const POOL_IMAGE_REVISION: &str = "banlieue.io/pool-image-revision";
    /// A hash of the pool's template when the VM was made.
    pub const POOL_TEMPLATE: &str = "banlieue.io/pool-template";
    /// On a snapshot or a backup: the VMSnapshotSchedule that took it, and will delete it.
    pub const SCHEDULE: &str = "banlieue.io/schedule";
    /// On the VMs and volumes that a VirtualMachineSet made: its name.
    pub const SET: &str = "banlieue.io/set";
    /// On a claimed VM: the claim's name, shortened to fit.
    pub const CLAIM: &str = "banlieue.io/claim";
    /// On an import Job and its rights: the image's name, shortened to fit.
    pub const VM_IMAGE: &str = "banlieue.io/vmimage";
    /// `"true"` on a Provider stops new placements.
    pub const UNSCHEDULABLE: &str = "banlieue.io/unschedulable";
    /// On a Secret or ConfigMap that a Provider with VMs logs in with.
    pub const HELD: &str = "banlieue.io/held";
    /// On each Lease that a role has held, so that the controller watches no others.
    pub const LEASE: &str = "banlieue.io/lease";
    /// With the value [`OPERATOR`], on everything that the operator makes.
    pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
    pub const OPERATOR: &str = "banlieue-operator";
    /// On a failure domain: its own name.
    pub const NAME: &str = "name";
    /// On a failure domain that is one host: the host's name.
    pub const HOST: &str = "host";
}

/// The annotation keys.
pub mod annotation {
    pub const MACHINE_ID: &str = "banlieue.io/machine-id";
    pub const PLACEMENT: &str = "banlieue.io/placement";
    pub const PINNED_CLASS: &str = "banlieue.io/pinned-class";
    /// The addresses that pools have given, by interface.
    pub const ADDRESSES: &str = "banlieue.io/addresses";
    /// On a machine: the keys of the labels that it has from its VirtualMachine.
    pub const COPIED_LABELS: &str = "banlieue.io/copied-labels";
    /// On a machine: the backend's id of the task that is creating its VM.
    pub const TASK: &str = "banlieue.io/task";
    /// On an IPAddressClaim: the VirtualMachine or machine that it is for, as `KIND/NAME`.
    pub const CLAIMANT: &str = "banlieue.io/claimant";
    /// On a Secret with the label `TENANT`, or on a hook's Job: the machine's name.
    pub const MACHINE: &str = "banlieue.io/machine";
    /// On a machine that was placed for Cluster API: its Cluster's name.
    pub const CLUSTER: &str = "banlieue.io/cluster";
    /// The machine's `providerID`, mirrored to its VirtualMachine.
    pub const PROVIDER_ID: &str = "banlieue.io/provider-id";
    /// What the provider claimed on the backend. Until it is there, creation has not begun.
    pub const INTENT: &str = "banlieue.io/intent";
    /// Holds the machine id. On a machine it permits destroying the VM. On a VirtualMachine it
    /// records that the machine was given that permission.
    pub const DESTROY: &str = "banlieue.io/destroy";
    /// Holds the machine id. In place of `DESTROY`, it has the machine take its mark off the VM.
    pub const RETAIN: &str = "banlieue.io/retain";
    /// Where the VM is on its way to.
    pub const MOVE: &str = "banlieue.io/move";
    /// How far the VM's VirtualMachineMigration is, and where its other copy is.
    pub const MIGRATION: &str = "banlieue.io/migration";
    /// `"true"` approves one move, and is removed when that begins.
    pub const MIGRATE: &str = "banlieue.io/migrate";
    /// The failure domain that the VM is to migrate to. It is removed when that migration ends.
    pub const MIGRATE_TO: &str = "banlieue.io/migrate-to";
    /// On a VM that a pool made: a keyed hash of the user data that it was given.
    pub const POOL_USER_DATA: &str = "banlieue.io/pool-user-data";
    /// These two say how a VM's hook has ended: `Succeeded`, `Failed` or `Skipped`. It then does not run again.
    pub const POST_CREATE: &str = "banlieue.io/post-create";
    pub const PRE_DELETE: &str = "banlieue.io/pre-delete";
    /// Each new value restarts the VM once.
    pub const RESTART: &str = "banlieue.io/restart";
    /// Has one request cut the power at once: with `"true"` a stop, and with the value of `RESTART` that
    /// restart. The controller copies it to the machine, and removes it afterwards.
    pub const FORCE_STOP: &str = "banlieue.io/force-stop";
    /// On a Service with no selector: a label selector for the VMs that are its endpoints.
    pub const VM_SELECTOR: &str = "banlieue.io/vm-selector";
    /// On a machine: the value of `RESTART` that has been acted on.
    pub const RESTARTED: &str = "banlieue.io/restarted";
    /// On a machine: the generation whose changes have had their automatic restart.
    pub const RESTARTED_FOR: &str = "banlieue.io/restarted-for";
    /// On a machine: when its VM's first start was refused for lack of room. While it is there,
    /// the provider does not start the VM.
    pub const NEVER_RAN: &str = "banlieue.io/never-ran";
    /// On a VirtualMachine: the places that it was taken from for lack of room.
    pub const REFUSALS: &str = "banlieue.io/refusals";
    /// On what the operator makes: its Provider, as `NAMESPACE/NAME`.
    pub const PROVIDER: &str = "banlieue.io/provider";
    /// On what the operator makes: the ProviderClass that it was made from, if there was one.
    pub const PROVIDER_CLASS: &str = "banlieue.io/provider-class";
    /// On a Provider, as `FROM/TO`: installation `TO` takes over all that `FROM` holds on the backend.
    pub const TAKE_OVER: &str = "banlieue.io/take-over";
    /// On a paused machine: a token that its VM's mark holds too. The cluster that resumes it gets the VM.
    pub const HANDOVER: &str = "banlieue.io/handover";
    /// On a snapshot or a volume: its VirtualMachine, while that has `deletionProtection`.
    /// On an IPAddressClaim: its claimant, while that may have a VM.
    pub const PROTECTED_BY: &str = "banlieue.io/protected-by";
    /// `"1"` on a VM that was given its user data by the rules of format 1, which it is still compared by.
    pub const USER_DATA_FORMAT: &str = "banlieue.io/user-data-format";
    /// On a machine whose guest may stay off: the VM has been seen running, so it is not started again.
    pub const HAS_RUN: &str = "banlieue.io/has-run";
    /// On a machine that has no VM yet: it has seen one that was created for an earlier object of its name.
    pub const SAW_EARLIER_VM: &str = "banlieue.io/saw-earlier-vm";
    /// On a VM that a pool made: `POOL/VM`, so that a copy under another name is no member.
    pub const MEMBER_OF: &str = "banlieue.io/member-of";
    /// On a VM that a VirtualMachineSet made: its name. Unlike the label, users cannot write it.
    pub const SET: &str = "banlieue.io/set";
    /// On such a VM: the labels, annotations and spec that the set last gave it.
    pub const SET_TEMPLATE: &str = "banlieue.io/set-template";
    /// On a claim: the member that it has, or is about to take.
    pub const MEMBER: &str = "banlieue.io/member";
    /// On a claim, on the VM that is bound to it, and on that VM's machine.
    pub const CLAIM_ID: &str = "banlieue.io/claim-id";
    pub const BOUND_AT: &str = "banlieue.io/bound-at";
    pub const CLAIM_SUBJECT_ISSUER: &str = "banlieue.io/claim-subject-issuer";
    pub const CLAIM_SUBJECT_ID: &str = "banlieue.io/claim-subject-id";
    /// On a snapshot, a restore or a volume: what has been done for it on a backend.
    pub const RECORD: &str = "banlieue.io/record";
    /// On a VMImage: each new value imports it again.
    pub const FORCE_REIMPORT: &str = "banlieue.io/force-reimport";
    /// On an OSArtifact: a hash of all that went into it.
    pub const BUILD_INPUTS: &str = "banlieue.io/build-inputs";
    pub const CLUSTER_API_PAUSED: &str = "cluster.x-k8s.io/paused";
    pub const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";
}

/// The finalizers. Each machine kind names its own.
pub mod finalizer {
    pub const VIRTUAL_MACHINE: &str = "banlieue.io/virtualmachine";
    /// Holds a machine that has no VirtualMachine until its IPAddressClaims are gone.
    pub const ADDRESSES: &str = "banlieue.io/addresses";
    /// Holds a snapshot until the backend's is gone.
    pub const SNAPSHOT: &str = "banlieue.io/snapshot";
    /// Holds a backup until it is gone from its store.
    pub const BACKUP: &str = "banlieue.io/backup";
    /// Holds a VirtualMachineMigration while its VM has two copies.
    pub const MIGRATION: &str = "banlieue.io/migration";
    /// Holds a restore that has begun until it has ended.
    pub const RESTORE: &str = "banlieue.io/restore";
    /// Holds a volume while it is attached, and until its disk is gone.
    pub const VOLUME: &str = "banlieue.io/volume";
    /// Holds a pool until its unclaimed members are gone.
    pub const POOL: &str = "banlieue.io/pool";
    /// Holds a set until its VMs are gone.
    pub const SET: &str = "banlieue.io/set";
    /// Holds a claim until its VM is gone.
    pub const CLAIM: &str = "banlieue.io/claim-protection";
    /// Holds an image until the providers have removed what they imported.
    pub const IMPORTED: &str = "banlieue.io/imported";
    /// Holds a class, an image or a Provider while a VM uses it.
    pub const IN_USE: &str = "banlieue.io/in-use";
    /// On a Provider while it selects other namespaces or has VMs or volumes of theirs. It keeps the
    /// rights that it needs for those.
    pub const SHARED: &str = "banlieue.io/shared";
    /// Holds a Provider until its workload is gone, and its rights while it has VMs.
    pub const PROVIDER_WORKLOAD: &str = "banlieue.io/provider-workload";
    /// With a hash of the Provider after it, holds what the Provider logs in with.
    pub const CREDENTIALS_PREFIX: &str = "banlieue.io/credentials-";
}

/// The features that have a meaning to banlieue itself.
pub mod feature {
    pub const SECURE_BOOT: &str = "efiSecureBoot";
    pub const TPM: &str = "vtpm";
    pub const NESTED_VIRTUALIZATION: &str = "nestedVirtualization";
    pub const HOT_ADD_CPU: &str = "hotAddCPU";
    pub const HOT_ADD_MEMORY: &str = "hotAddMemory";
    pub const GPU_PASSTHROUGH: &str = "gpuPassthrough";
    /// These are also switched on in the VM. Any other only chooses its place.
    pub const SWITCHED_ON: [&str; 4] =
        [NESTED_VIRTUALIZATION, HOT_ADD_CPU, HOT_ADD_MEMORY, GPU_PASSTHROUGH];

    pub(crate) fn those_on(features: &[(bool, &str)]) -> Vec<String> {
        features.iter().filter(|(is_on, _)| *is_on).map(|(_, name)| (*name).into()).collect()
    }
}

/// The keys of a failure domain's `raw` attributes that say where on its backend it is.
pub mod location {
    pub const NODE: &str = "node";
    pub const DATACENTER: &str = "datacenter";
    pub const CLUSTER: &str = "cluster";
    pub const ALL: [&str; 3] = [NODE, DATACENTER, CLUSTER];
    /// This one says why no migrating VM's disks can be written there.
    pub const NO_UPLOADS: &str = "noUploads";
    /// This one names the hypervisor's own load balancer, if that is on.
    pub const BALANCER: &str = "balancer";
}

/// The keys read from a Secret or ConfigMap when a reference names none.
pub mod key {
    pub const USER_DATA: &str = "user-data";
    pub const SSH_KEYS: &str = "ssh-keys";
    pub const CA_BUNDLE: &str = "ca.crt";
}

/// How an installed guest announces itself.
pub mod marker {
    pub const FILE: &str = "/run/banlieue/phase";
    pub const GUESTINFO: &str = "guestinfo.banlieue.phase";
    pub const VALUE: &str = "installed";
}

/// The field manager of one Provider's row in a VMImage's status.
pub fn image_row_manager(namespace: &str, provider: &str) -> String {
    crate::identity::shorten(&format!("banlieue.io/provider/{namespace}/{provider}"), 128)
}

/// The Lease that a role holds while it serves one namespace, or all. A namespace has no dot.
pub fn lease(role: &str, namespace: Option<&str>, provider: Option<&str>) -> String {
    let parts: Vec<_> = [Some(role), namespace, provider].into_iter().flatten().collect();
    crate::identity::shorten(&format!("banlieue-{}", parts.join(".")), 253)
}
