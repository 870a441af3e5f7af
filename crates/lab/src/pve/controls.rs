//! What a test can do to the cluster that the API cannot. Naming a node, a storage or a VM that
//! does not exist is recorded as a violation.

use std::time::Duration;

use anyhow::{Context, Result};

use super::api::ha;
use super::call::Call;
use super::config::Config;
use super::state::{State, Vm};
use super::storage::Storage;
use super::{Guest, Simulator, access};

impl Simulator {
    /// Sets the propagating ACL of `USER` and its token, or removes it if the list is empty. As on
    /// the real server, it replaces what the path would inherit.
    pub fn grant(&self, path: &str, privileges: &[&str]) -> Result<()> {
        let version = self.cluster.state.lock().options.version;
        let known = privileges.iter().map(|name| {
            let privilege = access::privileges(version).find(|known| known == name);
            privilege.with_context(|| format!("{version:?} has no privilege {name}"))
        });
        let known = known.collect::<Result<_>>()?;
        let path = access::normal_path(path);
        self.change(|state| match privileges {
            [] => drop(state.acl.remove(&path)),
            _ => drop(state.acl.insert(path, known)),
        });
        Ok(())
    }

    pub fn add_container(&self, vmid: u32, node: &str, config: &[(&str, &str)]) {
        self.change_existing(node, |state| {
            state.nodes.get(node)?;
            let config = Config::of(config);
            let container = Vm { node: node.into(), container: true, config, ..Vm::default() };
            state.vms.insert(vmid, container);
            state.collect_at_once(vmid);
            Some(())
        });
    }

    /// `kind` is a storage type, such as `dir`, `nfs`, `lvm`, `lvmthin`, `zfspool` or `rbd`. The
    /// type `plugin` stands for a third party's, which has names of its own for volumes.
    pub fn add_storage(
        &self,
        name: &str,
        kind: &str,
        shared: bool,
        content: &str,
        total_bytes: u64,
    ) {
        self.change(|state| state.storages.add(name, kind, shared, content, total_bytes));
    }

    /// A volume takes up its full size, except a linked clone, which takes up nothing.
    pub fn set_capacity(&self, storage: &str, total_bytes: u64) {
        self.change_storage(storage, |storage| storage.total = total_bytes);
    }

    /// Sets `snapshot-as-volume-chain`, with which only the latest snapshot can be restored.
    pub fn chain_snapshots(&self, storage: &str) {
        self.change_storage(storage, |storage| storage.chains_snapshots = true);
    }

    /// An offline storage lists nothing and frees nothing.
    pub fn set_storage_online(&self, storage: &str, online: bool) {
        self.change_storage(storage, |storage| storage.is_offline = !online);
    }

    /// Unmounts a directory, which then is active and empty, or mounts it again.
    pub fn toggle_mount(&self, storage: &str) {
        self.change_storage(storage, Storage::toggle_mount);
    }

    /// As when the node's `pvestatd` hangs: its storages work, and are listed as `unknown`.
    pub fn set_storage_statistics(&self, node: &str, on: bool) {
        self.change_existing(node, |state| {
            state.nodes.get_mut(node).map(|it| it.lacks_statistics = !on)
        });
    }

    /// Takes the VM's configuration file away, as to another cluster, and leaves its disks.
    pub fn remove_config(&self, vmid: u32) {
        self.change_existing(&vmid.to_string(), |state| {
            state.vms.remove(&vmid)?;
            state.collect(vmid);
            Some(())
        });
    }

    /// Sets a VM's lock as a task that died would leave it, or removes it as `qm unlock` does.
    pub fn set_lock(&self, vmid: u32, lock: Option<&str>) {
        self.change_existing(&vmid.to_string(), |state| {
            let config = &mut state.vms.get_mut(&vmid)?.config;
            config.values.remove("lock");
            lock.inspect(|lock| config.set("lock", *lock));
            Some(())
        });
    }

    fn change_storage(&self, name: &str, change: impl FnOnce(&mut Storage)) {
        self.change_existing(name, |state| state.storages.all.get_mut(name).map(change));
    }

    /// Cuts the node off. Its VMs and tasks go on.
    pub fn set_node_online(&self, node: &str, online: bool) {
        self.change_existing(node, |state| {
            state.nodes.get_mut(node).map(|it| it.offline = !online)
        });
    }

    pub fn set_maintenance(&self, node: &str, on: bool) {
        self.change_existing(node, |state| state.nodes.get_mut(node).map(|it| it.maintenance = on));
    }

    /// For a disk on a shared storage. [`Simulator::file`] reads it, and copies of the disk have it.
    pub fn write_disk(&self, volid: &str, content: &str) -> Result<()> {
        let written = self.cluster.state.lock().storages.write("pve1", volid, Some(content.into()));
        written.map_err(|failure| anyhow::anyhow!("{failure}"))
    }

    pub fn set_balancer(&self, on: bool) {
        self.change(|state| state.balances = on);
    }

    pub fn set_quorum(&self, quorate: bool) {
        self.change(|state| state.quorate = quorate);
    }

    /// As after `pvecm expected 1`, when `/cluster/status` goes on saying that there is no quorum.
    pub fn leave_status_stale(&self) {
        self.change(|state| state.has_stale_status = true);
    }

    pub fn stop_reporting(&self, node: &str) {
        self.change_existing(node, |state| {
            state.nodes.get_mut(node).map(|it| it.is_unreported = true)
        });
    }

    /// Adds a replication job. Nothing is copied.
    pub fn replicate(&self, vmid: u32, node: &str) {
        self.change(|state| state.replicas.push((vmid, node.into())));
    }

    pub fn expire_tickets(&self) {
        self.change(|state| state.tickets.clear());
    }

    pub fn expire_tickets_of(&self, user: &str) {
        self.change(|state| state.tickets.retain(|_, (owner, _)| owner != user));
    }

    /// Moves only the configuration: the VM arrives stopped, and without its local volumes. HA
    /// starts it later if it is a `started` resource.
    pub fn fail_over(&self, vmid: u32, node: &str) {
        self.change_existing(&format!("{vmid} or {node}"), |state| {
            state.nodes.get(node)?;
            state.vms.get_mut(&vmid)?.node = node.into();
            state.set_process(vmid, None);
            Some(())
        });
        ha::enforce_later(&Call::by_root(&self.cluster), vmid);
    }

    /// Such as `paused` or `io-error`. `stopped` ends the process, as when a guest powers off.
    pub fn set_qmp_status(&self, vmid: u32, status: &str) {
        self.change_existing(&vmid.to_string(), |state| {
            state.vms.get(&vmid)?;
            state.set_process(vmid, Some(status).filter(|&status| status != "stopped"));
            Some(())
        });
        ha::enforce_later(&Call::by_root(&self.cluster), vmid);
    }

    /// Holds for whichever VM has this VMID, now or later.
    pub fn set_guest(&self, vmid: u32, guest: Guest) {
        self.change(|state| state.guests.extend([(vmid, guest)]));
    }

    /// How long a second lasts in the timeouts of locks, shutdowns and `delay`. At first, one pace.
    pub fn set_second(&self, second: Duration) {
        self.change(|state| state.second = second);
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut State)) {
        let mut call = Call::by_root(&self.cluster);
        change(&mut call.state);
        call.step();
    }

    fn change_existing(&self, name: &str, change: impl FnOnce(&mut State) -> Option<()>) {
        self.change(|state| {
            if change(state).is_none() {
                state.violations.push(format!("the test named {name}, which does not exist"));
            }
        });
    }
}
