//! Copies of the guest's CD for a failover. HA starts a VM only on a node that has all its volumes,
//! so a CD on a node's own storage is put on the other nodes too, under the same name.

use std::collections::BTreeSet;

use banlieue_provider::{During, UserDataState};

use crate::Result;
use crate::config::{Config, Drive};
use crate::mark::{MachineMark, SeedPlace, Standby};
use crate::own_vm::OwnVm;
use crate::seed::{self, remove_seeds};
use crate::storage::{Content, Storages};

/// The guest's CD, if it is on a local storage and can be created again.
pub struct LocalCd {
    pub volume: String,
    storage: String,
    /// The nodes that have it for a failover.
    pub nodes: BTreeSet<String>,
    /// While the user data is half removed, the guest data at hand is not what is on the CD.
    is_being_replaced: bool,
    /// The node that a migration is about to take it to, on whichever storage that has.
    pub destination: Option<String>,
}

pub fn local_drive(own: OwnVm<'_>, config: &Config, mark: &MachineMark) -> Option<Drive> {
    let here = Storages::on(own.cluster, &own.place.node);
    let seed =
        mark.seed.as_ref().filter(|it| !here.is_shared(&it.storage) && it.adopted_file.is_none());
    seed?.drive_in(own.scope, config)
}

impl LocalCd {
    pub fn of(own: OwnVm<'_>, config: &Config, mark: &MachineMark) -> Option<Self> {
        let drive = local_drive(own, config, mark)?;
        let volume = drive.volume().to_owned();
        Some(Self {
            destination: None,
            storage: drive.storage()?.into(),
            nodes: mark.standby_nodes(&volume),
            is_being_replaced: volume.ends_with(&SeedPlace::bare_file(own.scope))
                && mark.common.state.user_data != Some(UserDataState::Removed),
            volume,
        })
    }

    /// Whether the node has the CD, or can be given it now.
    pub fn can_be_on(&self, own: OwnVm<'_>, node: &str) -> bool {
        let takes_it = || {
            Storages::on(own.cluster, node)
                .taking(Content::Isos)
                .any(|it| it.facts.name == self.storage)
        };
        node == own.place.node
            || self.nodes.contains(node)
            || self.destination.as_deref() == Some(node)
            || (!self.is_being_replaced && own.cluster.check_online(node).is_ok() && takes_it())
    }
}

/// Gives the CD to those of `nodes` that lack it.
pub async fn spread(own: OwnVm<'_>, nodes: &BTreeSet<String>) -> Result<()> {
    let (config, mark) = own.read().await?;
    match LocalCd::of(own, &config, &mark).filter(|cd| !nodes.is_subset(&cd.nodes)) {
        Some(cd) => upload(own, &cd.volume, &seed::current_cd(own.scope, &mark)?, nodes).await,
        None => Ok(()),
    }
}

/// Puts `image` on `nodes` as `volume`, which the VM's own node has already. The mark names each copy
/// before it exists, so that none is ever lost track of, and counts on it only afterwards.
/// One node's failure does not hold up the others.
pub async fn upload(
    own: OwnVm<'_>,
    volume: &str,
    image: &[u8],
    nodes: &BTreeSet<String>,
) -> Result<()> {
    let Some((storage, file)) = volume.split_once(":iso/") else { return Ok(()) };
    let (config, found) = own.read().await?;
    let mut holders = found.standby_nodes(volume);
    holders.insert(own.place.node.clone());
    let mut mark = found.clone();
    // The VM's own node is among them if someone has migrated the VM, and its CD, by hand.
    for place in nodes.union(&holders).map(|node| SeedPlace::new(node, storage)) {
        if mark.seed.as_ref() != Some(&place) && !mark.spare_seeds.contains(&place) {
            mark.spare_seeds.push(place);
        }
    }
    if mark != found {
        own.write_mark(&config, &mark).await?;
    }
    let mut outcome = Ok(());
    for node in nodes - &holders {
        match own.cluster.upload_iso(&node, storage, file, image).await {
            Ok(()) => drop(holders.insert(node)),
            failure => outcome = failure.during(format!("copy the guest's CD to {node}")),
        }
    }
    let (config, mark) = own.read().await?;
    let standby = Some(Standby { volume: volume.into(), nodes: holders });
    if standby != mark.standby {
        own.write_mark(&config, &MachineMark { standby, ..mark }).await?;
    }
    outcome
}

/// Deletes the copies on the nodes that are online and not among `kept`.
pub async fn withdraw(own: OwnVm<'_>, kept: &BTreeSet<String>) -> Result<()> {
    let (config, mut mark) = own.read().await?;
    let is_unwanted =
        |node: &String| !kept.contains(node) && own.cluster.check_online(node).is_ok();
    let Some(standby) = mark.standby.as_mut().filter(|it| it.nodes.iter().any(is_unwanted)) else {
        return Ok(());
    };
    standby.nodes.retain(|node| !is_unwanted(node));
    mark.standby.take_if(|standby| standby.nodes.is_empty());
    own.write_mark(&config, &mark).await?;
    remove_spares(own, &mut mark).await?;
    own.write_mark(&own.config().await?, &mark).await
}

/// Deletes each spare CD that no failover counts on, and takes it out of `mark`.
pub async fn remove_spares(own: OwnVm<'_>, mark: &mut MachineMark) -> Result<()> {
    let OwnVm { cluster, scope, place } = own;
    let here = Storages::on(cluster, &place.node);
    for spare in std::mem::take(&mut mark.spare_seeds) {
        let is_in_use = mark.seed.as_ref().is_some_and(|kept| {
            kept.storage == spare.storage
                && (kept.node == spare.node || here.is_shared(&kept.storage))
        });
        if is_in_use || mark.spare_seeds.contains(&spare) || !cluster.has_node(&spare.node) {
            continue;
        }
        if mark
            .standby
            .as_ref()
            .is_some_and(|it| it.nodes.contains(&spare.node) && spare.holds(scope, &it.volume))
        {
            mark.spare_seeds.push(spare);
            continue;
        }
        match remove_seeds(cluster, scope, &spare, Some(place.vmid)).await {
            // A node that is down must not keep the VM from being looked after.
            Err(_) if cluster.check_online(&spare.node).is_err() => mark.spare_seeds.push(spare),
            removed => removed?,
        }
    }
    Ok(())
}
