//! The client and what has been learned through it, shared by all machines.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use banlieue_provider::{BackendEvent, Notify, bail, failure, unless_gone};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Result;
use crate::api::{Client, Payload, Place};
use crate::config::Config;
use crate::intent::{ClusterIdentity, cluster_name};
use crate::inventory::{Guest, Inventory};
use crate::privileges::Privileges;
use crate::storage::Storages;

/// Proxmox has no events, and refreshes its listing every 10 s.
const POLL: Duration = Duration::from_secs(5);
const PARALLEL_READS: usize = 8;

/// How long a VMID is kept for the machine that chose it, which is time to record and use it.
const RESERVATION: Duration = Duration::from_secs(900);
const VMID_TRIES: usize = 20;

pub struct Cluster {
    pub api: Client,
    pub notify: Notify,
    pub inventory: Mutex<Inventory>,
    /// As discovery last found them.
    pub privileges: Mutex<Option<Arc<Privileges>>>,
    /// The major and the minor version.
    pub release: Mutex<Option<(u32, u32)>>,
    /// As it was last read.
    pub identity: Mutex<Option<ClusterIdentity>>,
    /// By machine id: the id of its last migration, and that one's task. The machine's status has
    /// the task too, unless an edit of the machine made that write fail.
    pub migrations: Mutex<HashMap<String, (String, String)>>,
    /// By node.
    pub bridges: Mutex<HashMap<String, (Vec<String>, Instant)>>,
    /// The VMIDs for which a shutdown task of ours is waiting.
    pub shutting_down: Mutex<HashSet<u32>>,
    listing: tokio::sync::Mutex<()>,
    reserved: Mutex<HashMap<u32, Instant>>,
    task_slots: Mutex<HashMap<String, (usize, Arc<Semaphore>)>>,
}

impl Cluster {
    pub fn new(api: Client, notify: Notify) -> Self {
        Self {
            api,
            notify,
            inventory: Mutex::default(),
            privileges: Mutex::default(),
            release: Mutex::default(),
            identity: Mutex::default(),
            migrations: Mutex::default(),
            bridges: Mutex::default(),
            shutting_down: Mutex::default(),
            listing: Default::default(),
            reserved: Mutex::default(),
            task_slots: Mutex::default(),
        }
    }

    /// Two requests each time, however many guests there are.
    pub async fn poll(self: Arc<Self>) {
        let mut was_reachable = true;
        loop {
            tokio::time::sleep(POLL).await;
            let is_reachable = self.list().await.is_ok();
            if std::mem::replace(&mut was_reachable, is_reachable) != is_reachable {
                (self.notify)(BackendEvent::Infrastructure);
            }
            let oldest = {
                let inventory = self.inventory.lock();
                let unmanaged = inventory.guests.values().filter(|guest| guest.is_unmanaged());
                let readable = unmanaged.filter(|guest| self.is_readable(&inventory, guest));
                readable.min_by_key(|guest| guest.read_at).map(|guest| guest.place().vmid)
            };
            let _ =
                self.read_guests(|guest| is_reachable && Some(guest.place().vmid) == oldest).await;
        }
    }

    /// Fails without quorum.
    pub async fn identify(&self) -> Result<ClusterIdentity> {
        let id = self.api.cluster_id().await?;
        let identity =
            ClusterIdentity { id, name: cluster_name(&self.api.members().await?).into() };
        *self.identity.lock() = Some(identity.clone());
        Ok(identity)
    }

    /// Brings the inventory up to the present. Callers that come together share one listing.
    pub async fn list(&self) -> Result<()> {
        let wanted_at = Instant::now();
        let _alone = self.listing.lock().await;
        if self.inventory.lock().listed_at < Some(wanted_at) {
            let asked_at = Instant::now();
            let rows = self.api.resources().await?;
            let changes = self.inventory.lock().merge(rows, asked_at);
            changes.owners.iter().for_each(|owner| (self.notify)(BackendEvent::Vm(owner)));
            if changes.infrastructure {
                (self.notify)(BackendEvent::Infrastructure);
            }
        }
        self.read_guests(|guest| guest.read_at.is_none()).await
    }

    /// As [`Cluster::list`], and with configs of other people's guests that are at most `age` old.
    pub async fn list_unmanaged(&self, age: Duration) -> Result<()> {
        self.refresh(|guest| guest.is_unmanaged().then_some(age)).await
    }

    /// As [`Cluster::list`], and reads each config again that is older than `age_limit` allows for
    /// its guest. Callers that come together share the reads.
    pub async fn refresh(&self, age_limit: impl Fn(&Guest) -> Option<Duration>) -> Result<()> {
        let wanted_at = Instant::now();
        self.list().await?;
        let _alone = self.listing.lock().await;
        self.read_guests(|guest| {
            age_limit(guest).is_some_and(|age| guest.read_at.is_none_or(|at| at + age < wanted_at))
        })
        .await
    }

    /// Whether the guest's config is not known, and cannot be read now.
    pub fn is_hidden(&self, inventory: &Inventory, guest: &Guest) -> bool {
        guest.read_at.is_none() && (guest.is_refused || !self.is_readable(inventory, guest))
    }

    fn is_readable(&self, inventory: &Inventory, guest: &Guest) -> bool {
        !inventory.is_offline(&guest.row.node) && !self.api.is_silent(&guest.row.node)
    }

    /// Passes over guests on nodes that are away.
    pub async fn read_guests(&self, is_due: impl Fn(&Guest) -> bool) -> Result<()> {
        let due: Vec<_> = {
            let inventory = self.inventory.lock();
            let due = inventory
                .guests
                .values()
                .filter(|guest| is_due(guest) && self.is_readable(&inventory, guest));
            due.map(|guest| (guest.place(), guest.is_container())).collect()
        };
        let reads = futures::stream::iter(due)
            .map(|(place, is_container)| self.read_guest(place, is_container));
        reads.buffer_unordered(PARALLEL_READS).try_collect().await
    }

    async fn read_guest(&self, place: Place, is_container: bool) -> Result<()> {
        if self.api.is_silent(&place.node) {
            return Ok(());
        }
        let read = if is_container {
            self.api.container_config(&place).await
        } else {
            self.api.config(&place).await
        };
        match unless_gone(read) {
            Ok(Some(config)) => {
                let owner = self.inventory.lock().learn(&place, &config);
                owner.inspect(|owner| (self.notify)(BackendEvent::Vm(owner)));
            }
            Err(error) if error.is_outage() && !self.api.is_silent(&place.node) => {
                return Err(error);
            }
            // What was read earlier must not pass for the present.
            Err(error) if !error.is_outage() => {
                if let Some(guest) = self.inventory.lock().guests.get_mut(&place.vmid) {
                    (guest.read_at, guest.is_refused) = (None, true);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Reads a VM's config from the node, with its pending changes.
    pub async fn config(&self, place: &Place) -> Result<Config> {
        self.check_online(&place.node)?;
        let config = self.api.config(place).await?;
        self.inventory.lock().learn(place, &config);
        Ok(config)
    }

    /// Where the guests are that match, by the last listing.
    pub fn places(&self, matches: impl Fn(&Guest) -> bool) -> Vec<Place> {
        let inventory = self.inventory.lock();
        inventory.guests.values().filter(|guest| matches(guest)).map(Guest::place).collect()
    }

    pub fn first_place(&self, matches: impl Fn(&Guest) -> bool) -> Option<Place> {
        self.inventory.lock().guests.values().find(|guest| matches(guest)).map(Guest::place)
    }

    pub fn has_node(&self, node: &str) -> bool {
        self.inventory.lock().nodes.iter().any(|row| row.node == node)
    }

    pub fn check_online(&self, node: &str) -> Result<()> {
        if self.inventory.lock().is_offline(node) {
            bail!(Unreachable, "node {node} is offline");
        }
        Ok(())
    }

    /// Fails while a task of one of these kinds, which this process does not follow, works on the VM.
    pub async fn check_idle(&self, place: &Place, kinds: &[&str]) -> Result<()> {
        let vmid = place.vmid.to_string();
        for task in self.api.untracked_tasks(&place.node).await? {
            // A disk that changes owner is named as `SOURCE-SLOT>TARGET-SLOT`.
            let is_on_it =
                task.upid.scope.split('>').any(|side| side.split('-').next() == Some(&vmid));
            if kinds.contains(&task.upid.kind.as_str())
                && (is_on_it || (task.is_ours && task.upid.kind == "qmcreate"))
            {
                bail!(Busy, "waiting for a {} task on node {}", task.upid.kind, place.node);
            }
        }
        Ok(())
    }

    /// Puts a file on a storage of `node`, in place of any of that name.
    pub async fn upload(
        &self,
        (node, storage): (&str, &str),
        content: &'static str,
        name: &str,
        payload: Payload,
    ) -> Result<()> {
        // Any node can write to a shared storage, and the one that is asked need not pass the file on.
        let has_it = |asked: &String| {
            Storages::on(self, asked).named(storage).is_some_and(|it| it.facts.shared)
        };
        let asked = self.api.asked_node().filter(has_it);
        self.api.upload(asked.as_deref().unwrap_or(node), storage, content, name, payload).await
    }

    pub async fn upload_iso(
        &self,
        node: &str,
        storage: &str,
        name: &str,
        image: &[u8],
    ) -> Result<()> {
        self.upload((node, storage), "iso", name, Payload::Bytes(image.into())).await
    }

    pub async fn read_bridges(&self, node: &str) -> Result<()> {
        let mut found = self.api.bridges(node).await?;
        found.sort();
        self.bridges.lock().insert(node.into(), (found, Instant::now()));
        Ok(())
    }

    pub fn has_bridge(&self, node: &str, bridge: &str) -> bool {
        self.bridges
            .lock()
            .get(node)
            .is_some_and(|(known, _)| known.iter().any(|name| name == bridge))
    }

    /// Permission to run one task after another on a node. A clone runs where its template is.
    pub async fn acquire_slot(&self, node: &str, limit: usize) -> Option<OwnedSemaphorePermit> {
        let semaphore = {
            let mut task_slots = self.task_slots.lock();
            task_slots.retain(|_, (size, _)| *size == limit);
            task_slots
                .entry(node.into())
                .or_insert_with(|| (limit, Arc::new(Semaphore::new(limit))))
                .1
                .clone()
        };
        semaphore.acquire_owned().await.ok()
    }

    /// A free VMID. Other tools take the lowest, and backups are filed by VMID, so a random one
    /// both avoids the race and seldom inherits another VM's history.
    pub async fn pick_vmid(&self, range: std::ops::RangeInclusive<u32>) -> Result<u32> {
        let first = *range.start();
        let last = *range.end();
        let start = fastrand::u32(first..=last.max(first));
        let mut candidates = (start..=last).chain(first..start);
        for _ in 0..VMID_TRIES {
            let vmid = {
                let inventory = self.inventory.lock();
                let mut reserved = self.reserved.lock();
                reserved.retain(|vmid, at| {
                    at.elapsed() < RESERVATION && !inventory.guests.contains_key(vmid)
                });
                let free = candidates.find(|vmid| {
                    !inventory.guests.contains_key(vmid) && !reserved.contains_key(vmid)
                });
                let Some(vmid) = free else { break };
                reserved.insert(vmid, Instant::now());
                vmid
            };
            let is_free = self.api.is_vmid_free(vmid).await;
            if is_free == Ok(true) {
                return Ok(vmid);
            }
            self.unreserve(vmid);
            is_free?;
        }
        Err(failure!(
            OutOfCapacity,
            "no VMID from {first} to {last} is free; widen spec.proxmox.vmidRange"
        ))
    }

    pub fn unreserve(&self, vmid: u32) {
        self.reserved.lock().remove(&vmid);
    }
}
