//! Looks for a missing VM on the namespace's other Providers.
//!
//! A machine that was restored from a backup names the host that its VM had then, and the VM may
//! have migrated since. So one host's answer does not prove that the VM is gone.

use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::infrastructure::machine::FoundOn;
use banlieue_api::ownership::is_made_by_controller;
use banlieue_api::provider::Provider;
use banlieue_runtime::Error;
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use tokio::time::Instant;

use super::{Pass, Reach};
use crate::installation::Custody;
use crate::{Backend, BackendError, Subject, Vm};

/// How long a search that found nothing is believed, for a machine that only waits.
const RESEARCH: Duration = Duration::from_secs(60);

pub(super) enum Search {
    /// Every Provider that could hold the VM has answered, and none has it.
    Nowhere,
    /// The problem says where it is.
    Found(Problem),
    /// Another cluster holds it there.
    Foreign(Problem),
}

impl<B: Backend> Pass<'_, B> {
    /// As [`Pass::search`], without asking every host again at each pass.
    pub(super) async fn search_in_turn(&mut self, reach: &Reach<B>) -> Result<Search, Error> {
        let is_recent = {
            let mut searched = self.context.searched.lock();
            searched.retain(|_, at| at.elapsed() < RESEARCH);
            searched.contains_key(&self.identity.id)
        };
        if is_recent {
            return Ok(Search::Nowhere);
        }
        let search = self.search(reach).await?;
        if matches!(search, Search::Nowhere) {
            self.context.searched.lock().insert(self.identity.id.clone(), Instant::now());
        }
        Ok(search)
    }

    /// Fails if a Provider that does not answer could be the one.
    pub(super) async fn search(&mut self, reach: &Reach<B>) -> Result<Search, Error> {
        let mut silent = None;
        for name in self.other_providers().await? {
            match self.look_on(&name).await {
                Ok(Some(vm)) => return Ok(self.note_found(reach, name, &vm)),
                Ok(None) => {}
                Err(error) => silent = Some((name, error)),
            }
        }
        let Some((name, error)) = silent else { return Ok(Search::Nowhere) };
        self.seen = None;
        let message = format!(
            "the VM is not on Provider {}, and Provider {name}, which may have it, does not answer ({error}); fix or delete that Provider",
            self.context.wakers.provider_name
        );
        Err(Problem::new(Reason::ConnectFailed, message).into())
    }

    /// Fails if another Provider has the VM too, or may have. Its disks there may be the same files.
    pub(super) async fn check_no_other_definition(&self) -> Result<(), Error> {
        if !self.vm().is_some_and(|vm| vm.may_have_left && vm.mark.finished) {
            return Ok(());
        }
        for name in self.other_providers().await? {
            let found = self.look_on(&name).await.map_err(|error| {
                let message = format!(
                    "Provider {name} may use the VM's disks too, and does not answer ({error}); fix or delete that Provider"
                );
                Problem::new(Reason::ConnectFailed, message)
            })?;
            if found.is_some() {
                let message = format!(
                    "Provider {name} has this VM too, as after a migration by hand, so nothing is removed; undefine it on one of the two hosts"
                );
                return Err(Problem::new(Reason::DuplicateMark, message).into());
            }
        }
        Ok(())
    }

    /// What is found on a migration's target, once the source no longer has the VM.
    pub(super) async fn foreign_on_target(&self, reach: &Reach<B>) -> Option<Problem> {
        let target = &self.blueprint.settings.move_to.as_ref()?.provider_ref.name;
        if self.vm().is_some() || *target == self.context.wakers.provider_name {
            return None;
        }
        // The migration itself reports a target that does not answer, and changes nothing then.
        match self.custody_of(reach, &self.look_on(target).await.ok()??) {
            Custody::Foreign(problem) => Some(problem),
            Custody::Ours | Custody::ToTake => None,
        }
    }

    async fn other_providers(&self) -> Result<Vec<String>, Error> {
        if !B::Machine::CHANGES_PROVIDER {
            return Ok(Vec::new());
        }
        let could_hold = |provider: &&Provider| {
            let class = self
                .context
                .provider_classes
                .get(&ObjectRef::new(&provider.spec.provider_class_ref.name));
            provider.name_any() != self.context.wakers.provider_name
                && provider
                    .backend(class.as_deref())
                    .is_none_or(|backend| backend == B::Machine::BACKEND)
        };
        let all = self.context.role.served::<Provider>().list(&Default::default()).await?;
        Ok(all.iter().filter(could_hold).map(ResourceExt::name_any).collect())
    }

    async fn look_on(&self, provider: &str) -> Result<Option<Vm<B>>, BackendError> {
        let peer = self.reach_peer(provider).await?;
        if !self.is_moving() {
            self.context.peers.lock().remove(&self.identity.id);
        }
        let subject = Subject { intent: None, ..self.subject(&peer) };
        let observation = self.context.read("observe", peer.backend.observe(&subject)).await?;
        let is_it =
            |vm: &Vm<B>| vm.mark.identity == self.identity && vm.mark.is_on(&vm.hardware_uuid);
        Ok(observation.vms.into_iter().find(is_it))
    }

    fn note_found(&mut self, reach: &Reach<B>, provider_name: String, vm: &Vm<B>) -> Search {
        let remedy = match is_made_by_controller(&self.machine) {
            true => "the controller follows it there",
            false => "set spec.providerRef to that",
        };
        let message = format!("the VM is on Provider {provider_name}; {remedy}");
        self.found_on = Some(FoundOn { provider_name, failure_domain: vm.failure_domain.clone() });
        match self.custody_of(reach, vm) {
            Custody::Foreign(problem) => Search::Foreign(problem),
            Custody::Ours | Custody::ToTake => {
                Search::Found(Problem::new(Reason::Pending, message))
            }
        }
    }
}
