//! A migration is a task of the source's. It locks the VM, and ends by itself whether or not anyone asks.

use std::time::Duration;

use banlieue_api::names::location;
use banlieue_provider::{
    ErrorKind, MachineScope, Migration, MigrationProgress as Progress, Migrations, Vm,
    refuse_with_snapshots,
};

use super::link::Connection;
use super::state::{Result, relocate};
use super::{Domain, Sim, SiteState, storage};

#[async_trait::async_trait]
impl Migrations<Self> for Sim {
    async fn migrate(
        &self,
        scope: &MachineScope<'_, Self>,
        _: Option<&Vm<Self>>,
        migration: &Migration<'_, Self>,
    ) -> Result<Progress> {
        advance(&self.0, scope, migration).await
    }
}

async fn advance(
    source: &Connection,
    scope: &MachineScope<'_, Sim>,
    migration: &Migration<'_, Sim>,
) -> Result<Progress> {
    let find = |site: &SiteState| {
        let found = site.vms.iter().find(|(uuid, vm)| vm.owner(uuid) == Some(scope.identity));
        Ok(found.map(|(uuid, vm)| (uuid.clone(), vm.clone())))
    };
    let id = &migration.target.id;
    let node = migration.target.location.get(location::NODE).cloned().unwrap_or_default();
    let under_way = || Progress::Running { message: "copying".into(), task: Some(id.clone()) };
    let found = source.read(find).await?;
    if let Some((uuid, Domain { migration: Some(running), .. })) = &found {
        if migration.target.cancelled && running == id {
            source
                .change("cancel", |site| Ok(site.vms.get_mut(uuid).map(|vm| vm.migration = None)))
                .await?;
        }
        return Ok(under_way());
    }
    let target = match &migration.destination {
        Ok(destination) => &destination.backend.0,
        Err(error) if error.kind == ErrorKind::Gone || found.is_some() => {
            return Ok(Progress::Failed(error.message.clone()));
        }
        Err(error) => return Err(error.clone()),
    };
    let Some((uuid, vm)) = found else {
        let has_arrived = target.read(find).await?.is_some();
        return Ok(if has_arrived {
            Progress::Arrived
        } else {
            Progress::Failed("the VM is gone".into())
        });
    };
    let stays_on_site = target.site == source.site;
    if stays_on_site && vm.node == node {
        return Ok(Progress::Arrived);
    } else if migration.target.cancelled {
        return Ok(Progress::cancelled());
    } else if migration.task.is_some() {
        return Ok(Progress::Failed("the task has failed".into()));
    } else if !stays_on_site && let Err(error) = refuse_with_snapshots(&storage::snapshots_of(&vm))
    {
        return Ok(Progress::Failed(error.message));
    }
    if target.read(|site| Ok(site.outdated_nodes.contains(&node))).await? {
        return Ok(Progress::Unsuitable(format!("node {node} is too old")));
    }
    let begin = |site: &mut SiteState| {
        site.idle_vm(&uuid)?.migration = Some(id.clone());
        tokio::spawn(run(source.clone(), target.site.clone(), node, uuid.clone(), id.clone()));
        Ok(under_way())
    };
    source.change("migrate", begin).await
}

async fn run(source: Connection, target: String, node: String, uuid: String, id: String) {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(100..8000))).await;
    let world = &mut *source.world.lock();
    let is_cut = world.links.get(&target).is_none_or(|link| link.is_cut);
    world.change(None, "migration ends", |sites| {
        let name = sites.get(&source.site)?.vms.get(&uuid)?.name.clone();
        let is_name_taken =
            sites.get(&target)?.vms.iter().any(|(other, vm)| *other != uuid && vm.name == name);
        sites
            .get_mut(&source.site)?
            .vms
            .get_mut(&uuid)?
            .migration
            .take_if(|running| *running == id)?;
        (!is_cut && !is_name_taken).then(|| relocate(sites, &uuid, [&source.site, &target], &node))
    });
}
