//! Checks a Machine's bootstrap Secret. The provider reads it again, and delivers it.

use banlieue_api::cluster_api::{CoreMachine, GROUP, bootstrap, label};
use banlieue_api::common::{GuestAgent, KeyRef};
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::user_data;
use banlieue_runtime::Error;
use banlieue_runtime::objects::data_of_secret;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use crate::context::Context;

pub const REASONS: [Reason; 4] = [
    Reason::WaitingForBootstrapData,
    Reason::BootstrapSecretInvalid,
    Reason::BootstrapSecretForbidden,
    Reason::UnsupportedBootstrapDataFormat,
];

pub struct BootstrapData {
    pub secret: KeyRef,
    /// `None` if the Secret does not give its format.
    pub guest_agent: Option<GuestAgent>,
}

pub fn secret_name(machine: &CoreMachine) -> Result<&str, Problem> {
    machine.spec.bootstrap.data_secret_name.as_deref().filter(|name| !name.is_empty()).ok_or_else(
        || {
            let message = format!(
                "waiting for Machine {} to name its bootstrap.dataSecretName",
                machine.name_any()
            );
            Problem::new(Reason::WaitingForBootstrapData, message)
        },
    )
}

pub async fn read(
    context: &Context,
    machine: &CoreMachine,
    name: &str,
) -> Result<BootstrapData, Error> {
    let fail =
        |reason, what: &str| Err(Problem::new(reason, format!("Secret {name} {what}")).into());
    let namespace = machine.namespace().unwrap_or_default();
    if context.is_provider_login(&namespace, name) {
        return fail(Reason::BootstrapSecretForbidden, "is what a Provider logs in with");
    }
    let api = context.manager.api::<Secret>(&namespace);
    let Some(secret) = api.get_opt(name).await? else {
        return fail(Reason::WaitingForBootstrapData, "does not exist yet");
    };
    // Without these checks, whoever can write a Machine could have any Secret delivered to a guest
    // of theirs.
    let cluster = &machine.spec.cluster_name;
    let config = &machine.spec.bootstrap.config_ref;
    let is_anothers = secret.owner_references().iter().any(|owner| {
        owner.controller == Some(true)
            && owner.api_version.contains(GROUP)
            && (&owner.kind, &owner.name) != (&config.kind, &config.name)
    });
    if is_anothers || name.ends_with(bootstrap::KUBECONFIG_SUFFIX) {
        return fail(
            Reason::BootstrapSecretForbidden,
            "is a kubeconfig, or belongs to something other than the Machine's bootstrap.configRef",
        );
    }
    if secret.labels().get(label::CLUSTER_NAME) != Some(cluster) {
        return fail(
            Reason::BootstrapSecretForbidden,
            &format!("is not marked as bootstrap data; label it {}={cluster}", label::CLUSTER_NAME),
        );
    }
    let data = data_of_secret(&secret);
    match data
        .get(bootstrap::VALUE)
        .filter(|value| !value.is_empty())
        .map(|value| user_data::bootstrap_data(value))
    {
        None => return fail(Reason::BootstrapSecretInvalid, "has nothing under the key value"),
        Some(Err(problem)) => {
            return fail(Reason::BootstrapSecretInvalid, &format!("cannot be used: {problem}"));
        }
        Some(Ok(_)) => {}
    }
    let guest_agent = match data.get(bootstrap::FORMAT).map(|format| format.trim_ascii()) {
        None | Some(b"") => None,
        Some(b"cloud-config") => Some(GuestAgent::CloudInit),
        Some(b"ignition") => Some(GuestAgent::Ignition),
        Some(_) => {
            return fail(
                Reason::UnsupportedBootstrapDataFormat,
                "has a format other than cloud-config and ignition",
            );
        }
    };
    Ok(BootstrapData {
        secret: KeyRef { name: name.into(), key: Some(bootstrap::VALUE.into()) },
        guest_agent,
    })
}
