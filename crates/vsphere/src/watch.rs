//! Keeps the inventory true, from one watch on all of vCenter.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use banlieue_provider::{BackendError, BackendEvent, Notify, failure};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch::Sender;

use crate::Result;
use crate::inventory::{Concern, Inventory, WATCHED};
use crate::soap::{Change, Client, Failure, Ref, Watch};
use crate::storage_policy::Policies;
use crate::tags::Tags;
use crate::volume_marks::Listings;

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(10);

pub struct VCenter {
    pub soap: Client,
    pub tags: Tags,
    pub policies: Policies,
    pub listings: Listings,
    /// The templates that this process has created, by name.
    pub imported: Mutex<Vec<(String, Ref)>>,
    pub clones: Mutex<crate::clones::Clones>,
    notify: Notify,
    inventory: Mutex<Inventory>,
    /// Whether the inventory is current, or why not. `None` while it is being read.
    health: Sender<Option<Result<()>>>,
    /// Counts the calls of [`VCenter::catch_up`], and how many of them the inventory has answered.
    asked: Sender<u64>,
    answered: Sender<u64>,
}

impl VCenter {
    pub fn new(soap: Client, notify: Notify) -> Self {
        Self {
            soap,
            notify,
            tags: Tags::default(),
            policies: Policies::default(),
            listings: Listings::default(),
            imported: Mutex::default(),
            clones: Mutex::default(),
            inventory: Mutex::default(),
            health: Sender::new(None),
            asked: Sender::new(0),
            answered: Sender::new(0),
        }
    }

    /// Waits until the watch works. The inventory may still lag a little.
    pub async fn synced(&self) -> Result<()> {
        let health = self
            .health
            .subscribe()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|health| health.clone());
        health.unwrap_or_else(|| Err(failure!(Unreachable, "the watch has ended")))
    }

    /// Waits until the inventory shows all that happened before this call. Callers that wait at the
    /// same time share one request, which returns only what has changed.
    pub async fn catch_up(&self) -> Result<()> {
        self.synced().await?;
        self.asked.send_modify(|count| *count += 1);
        let own = *self.asked.borrow();
        let mut answered = self.answered.subscribe();
        let mut health = self.health.subscribe();
        tokio::select! {
            _ = answered.wait_for(|count| *count >= own) => Ok(()),
            Ok(Some(failed)) = async { health.wait_for(|it| matches!(it, Some(Err(_)))).await.map(|it| it.clone()) } => failed,
        }
    }

    pub async fn uuid(&self) -> Result<String> {
        Ok(self.soap.session().await?.content.text_at("about.instanceUuid").into())
    }

    pub fn inventory(&self) -> MutexGuard<'_, Inventory> {
        self.inventory.lock()
    }

    pub async fn log_out(&self) {
        tokio::join!(self.soap.log_out_of_rest(), self.soap.log_out());
    }

    pub async fn watch(self: Arc<Self>) {
        let mut last = None;
        let mut delay = FIRST_RETRY;
        loop {
            let Err(failure) = self.follow(&mut last).await;
            let was_healthy = *self.health.borrow() == Some(Ok(()));
            let is_expired = matches!(failure, Failure::Expired);
            if let Some(watch) = last.take_if(|_| is_expired) {
                self.soap.expire(&watch.session).await;
            }
            if was_healthy {
                delay = FIRST_RETRY;
            }
            if was_healthy && is_expired {
                self.health.send_replace(None);
                continue;
            }
            self.health.send_replace(Some(Err(BackendError::from(failure).into_outage())));
            if was_healthy {
                (self.notify)(BackendEvent::Infrastructure);
            }
            tokio::time::sleep(delay).await;
            delay = (delay * 2).min(LONGEST_RETRY);
        }
    }

    /// A reply may have been lost, so a watch that has failed is never taken up again.
    async fn follow(&self, last: &mut Option<Watch>) -> Result<Infallible, Failure> {
        if let Some(old) = last {
            old.stop(&self.soap).await?;
        }
        let watch = last.insert(Watch::new(self.soap.session().await?));
        watch.start(&self.soap, WATCHED).await?;
        let mut fresh = Inventory::default();
        loop {
            let (changes, has_more) = watch.changes_so_far(&self.soap).await?;
            changes.into_iter().for_each(|change| drop(fresh.apply(change)));
            if !has_more {
                break;
            }
        }
        *self.inventory() = fresh;
        self.health.send_replace(Some(Ok(())));
        (self.notify)(BackendEvent::Connected);
        loop {
            let asked = *self.asked.borrow();
            if asked == *self.answered.borrow() {
                let mut later = self.asked.subscribe();
                let is_asked = async { drop(later.wait_for(|count| *count > asked).await) };
                self.apply(watch.next_changes(&self.soap, is_asked).await?);
                continue;
            }
            let (changes, has_more) = watch.changes_so_far(&self.soap).await?;
            self.apply(changes);
            if !has_more {
                self.answered.send_replace(asked);
            }
        }
    }

    fn apply(&self, changes: Vec<Change>) {
        for change in changes {
            let concern = self.inventory().apply(change);
            match concern {
                Concern::Machines(owners) => {
                    owners.iter().for_each(|owner| (self.notify)(BackendEvent::Vm(owner)))
                }
                Concern::Infrastructure => (self.notify)(BackendEvent::Infrastructure),
                Concern::Nobody => {}
            }
        }
    }
}
