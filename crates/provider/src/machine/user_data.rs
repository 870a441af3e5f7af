//! Reads a machine's user data, and removes a Secret's from the backend once the guest has read it.

use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::ConditionType::UserDataRemoved;
use banlieue_api::condition::{Conditions, Problem, Reason};
use banlieue_api::names::annotation;
use banlieue_api::provider::Provider;
use banlieue_api::user_data;
use banlieue_runtime::Error;
use banlieue_runtime::objects::data_of_secret;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::{Pass, Reach};
use crate::{Backend, GuestData, RunState, UserDataState, Vm};

const RETRY: Duration = Duration::from_secs(30);

impl<B: Backend> Pass<'_, B> {
    /// What the guest is to find on the backend. User data that has been removed is left out.
    pub(super) async fn guest_data(&self, reach: &Reach<B>) -> Result<GuestData, Error> {
        let state = self.vm().and_then(|vm| vm.mark.state.user_data);
        let text = match state {
            Some(UserDataState::Removed) => None,
            _ => self.read_user_data(reach).await?,
        };
        Ok(self.guest_data_with(text)?)
    }

    fn guest_data_with(&self, user_data: Option<String>) -> Result<GuestData, Problem> {
        let mut guest = GuestData::new(&self.identity, &self.blueprint, user_data)?;
        guest.announce(self.machine.settings().provider_id.as_deref());
        Ok(guest)
    }

    async fn read_user_data(&self, reach: &Reach<B>) -> Result<Option<String>, Error> {
        let (role, settings) = (&self.context.role, &self.blueprint.settings);
        let Some(source) = &settings.user_data_secret_ref else {
            let text = settings.user_data.as_ref().map(|text| user_data::decode(text.as_bytes()));
            return Ok(text.transpose()?);
        };
        // The controller has checked where the data in a Secret that it rendered came from.
        let is_rendered = source.name.starts_with(&self.identity.file_prefix());
        let others = match is_rendered {
            true => Vec::new(),
            false => role.served::<Provider>().list(&Default::default()).await?.items,
        };
        if others
            .iter()
            .chain([&*reach.provider])
            .any(|provider| provider.logs_in_with(&source.name))
        {
            return Err(user_data::credentials_refused(&source.name).into());
        }
        let data =
            role.served::<Secret>().get_opt(&source.name).await?.as_ref().map(data_of_secret);
        if data.is_none() && is_rendered {
            let message = "waiting for the controller to render the user data";
            return Err(Problem::new(Reason::Pending, message).into());
        }
        let bootstrap = data.as_ref().and_then(|data| data.get(source.key.as_ref()?));
        let is_bootstrap = self.machine.annotations().contains_key(annotation::CLUSTER);
        Ok(Some(match bootstrap.filter(|_| is_bootstrap) {
            Some(stored) => user_data::bootstrap_data(stored)?,
            None => user_data::from_object(
                &format!("Secret {}", source.name),
                data.as_ref(),
                source.key.as_deref(),
            )?,
        }))
    }

    /// Whether the backend holds user data that is to be removed.
    pub(super) fn exposes_user_data(&self, vm: &Vm<B>) -> bool {
        let settings = &self.blueprint.settings;
        vm.mark.state.user_data == Some(UserDataState::Present) && !settings.retain_user_data
    }

    /// A failure is reported, and holds up nothing else.
    pub(super) async fn remove_user_data(&mut self, reach: &Reach<B>) -> Result<(), Error> {
        // An installer that is interrupted reads the data again.
        let is_due = self.vm().is_some_and(|vm| {
            self.exposes_user_data(vm)
                && vm.guest.has_read_user_data
                && matches!(vm.state, RunState::Running | RunState::Off)
                && !self.is_installing()
        });
        if !is_due {
            return Ok(());
        }
        match self.try_to_remove_user_data(reach).await {
            Err(Error::Problem(problem)) => {
                self.user_data_obstacle = Some(problem.message);
                self.recheck_within(RETRY);
                Ok(())
            }
            other => other,
        }
    }

    async fn try_to_remove_user_data(&mut self, reach: &Reach<B>) -> Result<(), Error> {
        if !self.list_snapshots(reach).await?.is_empty() {
            let cause =
                "the VM has snapshots, and a guest that went back to one might need it again";
            self.user_data_obstacle = Some(cause.into());
            return Ok(());
        }
        let (subject, Some(vm)) = (self.subject(reach), self.vm()) else { return Ok(()) };
        let rest = self.guest_data_with(None)?;
        let removal = reach.backend.remove_user_data(&subject, vm, &rest);
        self.context.change("remove_user_data", &self.identity, removal).await?;
        self.write_mark_state(reach, |state| state.user_data = Some(UserDataState::Removed)).await
    }

    pub(super) fn describe_user_data(&self, vm: &Vm<B>, conditions: &mut Conditions) {
        if vm.mark.state.user_data == Some(UserDataState::Removed) {
            conditions.judge(UserDataRemoved, None);
        } else if self.exposes_user_data(vm) {
            let unproven = "the guest has given no proof that it has read it";
            let cause = self.user_data_obstacle.as_deref().unwrap_or(unproven);
            let message = format!("the user data is still on the backend: {cause}");
            conditions.deny(UserDataRemoved, &Problem::new(Reason::UserDataNotRead, message));
        } else {
            conditions.remove(UserDataRemoved);
        }
    }
}
