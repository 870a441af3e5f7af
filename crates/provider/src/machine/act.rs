//! Carries out a decision's action on the backend.

use banlieue_lifecycle::machine::Action;

use super::Executor;
use crate::{Backend, BackendError, Edit, ErrorKind, MachineScope, PowerAction, failure};

impl<B: Backend> Executor<'_, B> {
    pub(super) async fn act(&mut self, action: &Action) -> Result<(), BackendError> {
        if *action == Action::Create {
            let provider_id = B::future_provider_id(&self.scope(self.host()?));
            self.guest_data.announce(provider_id.as_deref());
        }
        let host = self.host()?;
        let backend = &*host.backend;
        let scope = self.scope(host);
        match action {
            Action::Create => {
                if let Some(source) = &scope.blueprint.settings.source
                    && let Some(location) = &source.location_name
                {
                    return Box::pin(self.restore_vm(host, source, location)).await;
                }
                if scope.is_migrated() {
                    return Box::pin(self.copy_vm(host)).await;
                }
                let original = self.find_original(host).await;
                let scope = MachineScope { original: original.as_ref(), ..scope };
                let creation = backend.create(&scope, self.vm.as_ref(), &self.guest_data);
                self.change("create", creation).await
            }
            Action::Adopt { id } => {
                self.change("adopt", backend.adoption()?.adopt(&scope, id)).await
            }
            Action::Power(action) => {
                let call = match action {
                    PowerAction::Run => "run",
                    PowerAction::Suspend => "suspend",
                    PowerAction::Shutdown | PowerAction::RepeatShutdown => "shutdown",
                    PowerAction::ForceOff => "force_off",
                };
                self.change(call, backend.power(&scope, self.vm()?, *action)).await
            }
            Action::Edit(edit @ Edit::HighAvailability) => {
                let guest_data = self.guest_data_to_copy(host).await;
                let scope = MachineScope { guest_data: guest_data.as_ref(), ..scope };
                self.change("edit", backend.edit(&scope, self.vm()?, edit)).await
            }
            Action::Edit(edit @ Edit::SshKeys) => {
                let keys = self.read_ssh_keys().await;
                let keys = keys.map_err(|error| failure!(Busy, "{}", error.problem()))?;
                let scope = MachineScope { ssh_keys: Some(&keys), ..scope };
                self.change("edit", backend.edit(&scope, self.vm()?, edit)).await
            }
            Action::Edit(edit @ Edit::AttachVolume(tag)) => {
                // `Invalid` would mean that the attachment needs a restart, which mends no source.
                let filled = Box::pin(self.fill_volume(host, tag)).await;
                filled.map_err(|it| {
                    it.reclassified(ErrorKind::Invalid, ErrorKind::MissingReference)
                })?;
                self.change("edit", backend.edit(&scope, self.vm()?, edit)).await
            }
            Action::Edit(edit) => self.change("edit", backend.edit(&scope, self.vm()?, edit)).await,
            Action::SaveDefinition => {
                let saving = backend.failovers()?.save_definition(&scope, self.vm()?);
                self.change("save_definition", saving).await
            }
            Action::Migrate(target) | Action::FailOver(target, _) => {
                let order =
                    if let Action::FailOver(_, order) = action { Some(*order) } else { None };
                let (progress, intent) = self.migrate(host, target, order).await?;
                self.state.facts.migration = Some(progress);
                self.state.facts.intent_on_target = intent;
                Ok(())
            }
            Action::WriteMark(mark) => {
                let write = backend.write_mark_state(&scope, self.vm()?, mark);
                self.change("write_mark", write).await?;
                self.vm.iter_mut().for_each(|vm| vm.mark.state.clone_from(mark));
                Ok(())
            }
            Action::SetAutostart(is_on) => {
                self.change("autostart", backend.disks()?.set_autostart(&scope, self.vm()?, *is_on))
                    .await
            }
            Action::RemoveUserData => {
                let rest = self.guest_data_with(None, &Default::default())?;
                let removal = backend.remove_user_data(&scope, self.vm()?, &rest);
                self.change("remove_user_data", removal).await
            }
            Action::MarkVolume(volume, record) => self.marks(host).write(volume, record).await,
            Action::TakeSnapshot { name, description } => {
                let taking =
                    backend.snapshots()?.take_snapshot(&scope, self.vm()?, name, description);
                self.state.facts.consistency = Some(self.change("take_snapshot", taking).await?);
                Ok(())
            }
            // It is repeated for each open record and changes no data, so it has no audit line.
            Action::Thaw => self.context.read("thaw", backend.snapshots()?.thaw(self.vm()?)).await,
            Action::Revert { snapshot } => {
                let revert = backend.snapshots()?.revert(&scope, self.vm()?, snapshot);
                self.change("revert", revert).await
            }
            Action::RemoveSnapshot { name } => {
                let removal = backend.snapshots()?.remove_snapshot(&scope, self.vm()?, name);
                self.change("remove_snapshot", removal).await
            }
            Action::Consolidate => {
                let step = backend.snapshots()?.consolidate(&scope, self.vm()?);
                self.change("consolidate", step).await
            }
            Action::RemoveMark => {
                let scope = MachineScope { volume_files: &self.volume_files(), ..scope };
                self.change("release", backend.remove_mark(&scope, self.vm()?)).await
            }
            Action::Destroy => {
                let scope = MachineScope { volume_files: &self.volume_files(), ..scope };
                self.change("destroy", backend.destroy(&scope, self.vm.as_ref())).await
            }
        }
    }

    pub(super) async fn change<T>(
        &self,
        call: &'static str,
        work: impl Future<Output = Result<T, BackendError>>,
    ) -> Result<T, BackendError> {
        self.context.change(call, &self.state.spec.identity, work).await
    }
}
