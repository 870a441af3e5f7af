//! Who may do what.

use super::Version;
use super::call::Call;
use super::failure::{Failure, Outcome, refuse_if};

pub const ROOT: &str = "root@pam";

const COMMON: &str = "Datastore.Allocate Datastore.AllocateSpace Datastore.AllocateTemplate \
    Datastore.Audit Group.Allocate Mapping.Audit Mapping.Modify Mapping.Use Permissions.Modify \
    Pool.Allocate Pool.Audit Realm.Allocate Realm.AllocateUser SDN.Allocate SDN.Audit SDN.Use \
    Sys.AccessNetwork Sys.Audit Sys.Console Sys.Incoming Sys.Modify Sys.PowerMgmt Sys.Syslog \
    User.Modify VM.Allocate VM.Audit VM.Backup VM.Clone VM.Config.CDROM VM.Config.CPU \
    VM.Config.Cloudinit VM.Config.Disk VM.Config.HWType VM.Config.Memory VM.Config.Network \
    VM.Config.Options VM.Console VM.Migrate VM.PowerMgmt VM.Snapshot VM.Snapshot.Rollback";
const ONLY_V9: &str = "VM.GuestAgent.Audit VM.GuestAgent.FileRead VM.GuestAgent.FileSystemMgmt \
    VM.GuestAgent.FileWrite VM.GuestAgent.Unrestricted VM.Replicate";

pub fn privileges(version: Version) -> impl Iterator<Item = &'static str> {
    let own = if version == Version::V8 { "VM.Monitor" } else { ONLY_V9 };
    COMMON.split(' ').chain(own.split(' '))
}

pub fn normal_path(path: &str) -> String {
    format!("/{}", path.trim_matches('/'))
}

/// Privileges are written `A|B` where any one of them will do.
impl Call<'_> {
    pub fn is_root(&self) -> bool {
        self.user == ROOT
    }

    /// By the nearest ACL on the path or above it.
    pub fn inherits(&self, mut path: &str, privilege: &str) -> bool {
        while !self.is_root() {
            if let Some(granted) = self.state.acl.get(if path.is_empty() { "/" } else { path }) {
                return granted.contains(privilege);
            }
            let Some((parent, _)) = path.rsplit_once('/') else { return false };
            path = parent;
        }
        true
    }

    pub fn may(&self, path: &str, privileges: &str) -> bool {
        let pool = || {
            let vm = self.state.vms.get(&path.strip_prefix("/vms/")?.parse().ok()?)?;
            Some(format!("/pool/{}", vm.pool.as_ref()?))
        };
        privileges.split('|').any(|privilege| {
            self.inherits(path, privilege) || pool().is_some_and(|it| self.inherits(&it, privilege))
        })
    }

    pub fn demand(&self, path: &str, privileges: &str) -> Outcome {
        let allowed = self.may(path, privileges);
        if allowed { Ok(()) } else { Err(Failure::forbidden(&format!("{path}, {privileges}"))) }
    }

    /// The `pool` of a request that makes a VM stands in for the VM.
    pub fn demand_on_vm(&self, vmid: u32, privileges: &str) -> Outcome {
        match self.param("pool") {
            Some(pool) if self.may(&format!("/pool/{pool}"), privileges) => Ok(()),
            _ => self.demand(&format!("/vms/{vmid}"), privileges),
        }
    }

    pub fn demand_space(&self, storage: &str) -> Outcome {
        self.demand(&format!("/storage/{storage}"), "Datastore.AllocateSpace")
    }

    pub fn sees_storage(&self, storage: &str) -> bool {
        self.may(&format!("/storage/{storage}"), "Datastore.Audit|Datastore.AllocateSpace")
    }

    pub fn sees_vm(&self, vmid: u32) -> bool {
        self.may(&format!("/vms/{vmid}"), "VM.Audit")
    }

    pub fn check_pool(&self) -> Outcome {
        match self.param("pool").filter(|pool| !self.state.pools.contains_key(*pool)) {
            Some(pool) => Err(Failure::forbidden(&format!("pool '{pool}' does not exist"))),
            None => Ok(()),
        }
    }

    pub fn check_root_only(&self, parameters: &str) -> Outcome {
        for name in parameters.split(' ') {
            let given = self.param(name).is_some_and(|value| !matches!(value, "" | "0"));
            refuse_if!(given && !self.is_root(), name => "Only root may use this option.");
        }
        Ok(())
    }

    /// A user owns the tasks of its tokens, but not the other way round.
    pub fn owns_task_of(&self, starter: &str) -> bool {
        starter == self.user || starter.split('!').next() == Some(&self.user)
    }
}
