//! Which VMs a user has asked to destroy.

use super::*;

impl Auditor {
    /// Takes note of the VMs whose deletion has been asked for. Their objects may go before they do.
    pub(crate) fn note_deletions(&mut self, cluster: usize, api: &ApiServer) {
        let mut ids = Vec::new();
        let ended =
            api.of_kind(CLAIM).map(|(_, it)| it).filter(|it| !deleted_by(api, it).is_empty());
        self.ended_claims.extend(ended.map(|it| claim_of(it).into()));
        for (key, object) in api.of_kind(VM).filter(|(_, it)| !deleted_by(api, it).is_empty()) {
            let spec = &object["spec"];
            let policy = spec["deletionPolicy"].as_str().unwrap_or(if spec["adopt"].is_object() {
                "Retain"
            } else {
                "Delete"
            });

            let is_meant = is_deleted_on_purpose(api, object)
                || self.is_released(api, &key.namespace, &key.name);
            if is_meant && policy == "Delete" {
                let both = [Some(&**object), api.get(MACHINE, &key.namespace, &key.name)];
                let own = both.into_iter().flatten().map(id_of);
                let mut finalizers = items(&object["metadata"]["finalizers"]).iter();
                if finalizers.any(|it| text(it).starts_with("banlieue.io/")) {
                    self.due_deletions.extend(own.clone().map(|id| (cluster, id.into())));
                }
                if both[1].is_none()
                    && object["metadata"]["annotations"][annotation::DESTROY].is_null()
                {
                    self.lacked_machine.insert(id_of(object).into());
                }
                if is_deleted_on_purpose(api, object) {
                    self.ended_claims.insert(claim_of(object).into());
                }
                ids.extend(own);
            }
        }
        // Cluster API's Machines have no finalizer here, so one that was deleted has left only its UID.
        for (_, machine) in api.of_kind(MACHINE) {
            let mut owners = items(&machine["metadata"]["ownerReferences"])
                .iter()
                .filter(|it| it["kind"] == "Machine");
            if owners.any(|owner| api.deleted_by.contains_key(text(&owner["uid"]))) {
                ids.push(id_of(machine));
                self.due_deletions.insert((cluster, id_of(machine).into()));
            }
        }
        self.deletions.extend(ids.into_iter().map(|id| (cluster, id.into())));
    }

    /// A provider stops a VM and then removes its disks, and cannot see an administrator act in between.
    pub(crate) fn note_unregistered(&mut self, uuid: &str, vm: &Domain) {
        let is_asked = |owner: &Identity| self.deletions.iter().any(|(_, id)| *id == owner.id);
        if vm.power == PowerState::PoweredOff && vm.owner(uuid).is_some_and(is_asked) {
            self.half_destroyed.extend(vm.drives.iter().map(|drive| drive.file.clone()));
        }
    }

    /// Whether the VM is a pool's member, and no claim that still lasts is bound to it.
    pub(super) fn is_released(&self, api: &ApiServer, namespace: &str, name: &str) -> bool {
        let mut claims = api
            .of_kind(CLAIM)
            .filter(|(key, _)| key.namespace == namespace)
            .map(|(_, claim)| claim)
            .filter(|claim| {
                let notes = &claim["metadata"]["annotations"];
                claim["status"]["virtualMachineRef"]["name"] == name
                    || notes[annotation::MEMBER] == name && notes[annotation::BOUND_AT].is_string()
            });
        let now = banlieue_api::env::now().to_string();
        name.starts_with("pool-")
            && claims.all(|claim| {
                is_deleted_on_purpose(api, claim)
                    || claim["status"]["expiresAt"]
                        .as_str()
                        .is_some_and(|end| end.get(..19) <= now.get(..19))
                    || claim["spec"]["releaseOnShutdown"] == true
                        && self.have_shut_down.contains(name)
            })
    }
}
