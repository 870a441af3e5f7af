//! Answers a decision's reads.

use banlieue_api::blueprint::Machine;
use banlieue_api::record::Recorded;
use banlieue_api::snapshot::VirtualMachineSnapshot;
use banlieue_lifecycle::machine::Read;
use banlieue_runtime::objects::has_finalizer;
use banlieue_runtime::{Error, key};
use kube::ResourceExt;

use super::{Executor, Host, abandoned};
use crate::context::machine_key;
use crate::volume::marks::Marks;
use crate::{Backend, MachineScope, SnapshotObstacle};

impl<B: Backend> Executor<'_, B> {
    pub(super) async fn read(&mut self, read: Read) -> Result<(), Error> {
        let context = self.context;
        let manager = &context.manager;
        // These two are needed even while the backend cannot be reached.
        if read == Read::MachinesUninstalling {
            let answer = manager.is_uninstalling::<B::Machine>().await?;
            self.state.facts.machines_uninstalling = Some(answer);
            return Ok(());
        }
        if read == Read::HasFinalizer {
            self.state.facts.has_finalizer = Some(self.has_finalizer().await?);
            return Ok(());
        }
        let host = self.host()?;
        let backend = &*host.backend;
        let scope = self.scope(host);
        match read {
            Read::MachinesUninstalling | Read::HasFinalizer => {}
            // Abandoned VMs are deleted one at a time, and a later machine may have the name.
            Read::Slot { .. } if self.state.spec.is_abandoned => {
                self.state.facts.has_slot = Some(true)
            }
            Read::Vm => {
                match context.unless_off(context.read("observe", backend.observe(&scope))).await {
                    Ok(mut seen) => {
                        self.state.environment.volumes =
                            context.volumes.in_namespace(&self.state.spec.identity.namespace);
                        let vms = Vec::from_iter(seen.vms.iter().map(|vm| &vm.observed));
                        let own = self.state.observed(&vms, seen.in_flight);
                        self.vm = own.map(|index| seen.vms.swap_remove(index));
                    }
                    Err(error) => self.state.facts.observation = Some(Err(error)),
                }
            }
            Read::Slot { limit, urgency } => {
                let place = Vec::from_iter(scope.blueprint.location.values().cloned()).join("/");
                let has_slot =
                    context.slots.take(&place, &machine_key(&self.machine), limit, urgency);
                self.state.facts.has_slot = Some(has_slot);
            }
            Read::GuestData => {
                self.guest_data = self.read_guest_data(host).await?;
                self.state.facts.has_guest_data = Some(());
            }
            Read::NewIntent => {
                let intent = context.read("choose", backend.choose_intent(&scope)).await;
                self.state.facts.new_intent = Some(intent);
            }
            Read::CurrentIntent => {
                self.state.facts.current_intent = Some(backend.current_intent(self.vm()?).await);
            }
            Read::Owner { id } => {
                let owner = context.read("holder", backend.adoption()?.owner_of(&id)).await;
                self.state.facts.owner = Some(owner);
            }
            Read::OtherProviders => {
                self.state.facts.other_providers = Some(self.other_providers().await?);
            }
            Read::VmOn { provider } => {
                let vms = self.observe_on(&provider).await;
                self.state.facts.vms_on.insert(provider, vms);
            }
            Read::Snapshots => {
                self.state.facts.snapshots = Some(match backend.snapshots() {
                    Ok(it) => context.read("snapshots", it.list_snapshots(self.vm()?)).await,
                    Err(_) => Ok(Vec::new()),
                });
            }
            Read::SnapshotObstacle => {
                self.state.facts.snapshot_obstacle = Some(match backend.snapshots() {
                    Ok(snapshots) => {
                        let obstacle = snapshots.snapshot_obstacle(&scope, self.vm()?);
                        context.read("snapshot_obstacle", obstacle).await
                    }
                    Err(unsupported) => Ok(Some(SnapshotObstacle::Lasting(unsupported.message))),
                });
            }
            Read::ReadableDisks => {
                let opening = async { backend.disks()?.read_stopped(&scope, self.vm()?).await };
                let export = context.read("read_stopped", opening).await;
                self.state.facts.readable_disks = Some(export.map(|it| it.summary(scope.identity)));
            }
            Read::MarkedVolumes => {
                self.state.facts.marked_volumes = Some(self.marks(host).list().await);
            }
            Read::VolumeCustody(volume) => {
                let custody = self.marks(host).custody(&volume).await;
                self.state.facts.volume_custody.insert(volume.name, custody);
            }
            Read::NewVolumeRef(volume) => {
                let choice =
                    async { backend.volumes()?.choose_volume(&scope, self.vm()?, &volume).await };
                let backend_ref = context.read("choose", choice).await;
                self.state.facts.new_volume_refs.insert(volume.name, backend_ref);
            }
            Read::MachineExists { name } => {
                let machine = context.machines.get(&key(&scope.identity.namespace, &name));
                self.state.facts.machines_exist.insert(name, machine.is_some());
            }
            Read::Leftovers => {
                let scope = MachineScope { volume_files: &self.volume_files(), ..scope };
                let leftovers = backend.leftovers(&scope, self.vm.as_ref());
                let leftovers = context.read("leftovers", leftovers).await;
                self.state.facts.leftovers = Some(leftovers);
            }
            Read::CanDestroy => {
                let check = backend.volumes()?.check_destroy(&scope, self.vm()?);
                self.state.facts.can_destroy = Some(context.read("check_destroy", check).await);
            }
            Read::SnapshotsUninstalling => {
                let answer = manager.is_uninstalling::<VirtualMachineSnapshot>().await?;
                self.state.facts.snapshots_uninstalling = Some(answer);
            }
            Read::NamespaceDeleting => {
                let is_deleting = manager.is_namespace_deleting(&scope.identity.namespace).await?;
                self.state.facts.namespace_deleting = Some(is_deleting);
            }
        }
        Ok(())
    }

    /// For an abandoned VM, its entry on the Provider stands for the finalizer.
    async fn has_finalizer(&self) -> Result<bool, Error> {
        let identity = &self.state.spec.identity;
        if self.state.spec.is_abandoned {
            return abandoned::is_still_abandoned(self.context, identity).await;
        }
        let live = self.api().get_opt(&identity.name).await?;
        Ok(live.is_some_and(|live| {
            live.uid() == self.machine.uid() && has_finalizer(&live, B::Machine::FINALIZER)
        }))
    }

    pub(super) fn marks<'m>(&'m self, host: &'m Host<B>) -> Marks<'m, B> {
        Marks { context: self.context, backend: &host.backend, provider: &host.provider }
    }

    /// The files of every volume in the namespace, which deleting a machine must leave alone.
    pub(super) fn volume_files(&self) -> Vec<String> {
        let volumes = self.context.volumes.in_namespace(&self.state.spec.identity.namespace);
        volumes.iter().filter_map(|volume| Some(volume.record()?.backend_ref)).collect()
    }
}
