//! Carries user data from its source to the machine. What came from a Secret stays in one.

use banlieue_api::blueprint::Blueprint;
use banlieue_api::common::KeyRef;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::shorten;
use banlieue_api::names::{annotation, key, label};
use banlieue_api::pin::{Pin, Traces};
use banlieue_api::placeholders::Placeholders;
use banlieue_api::provider::Provider;
use banlieue_api::stored;
use banlieue_api::user_data;
use banlieue_api::vm::VirtualMachineSpec;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::{Pass, Stop, build};
use crate::machines::MachineView;
use crate::sources::SourceKind;

/// Decoded user data, with its placeholders still in it.
#[derive(Clone)]
pub struct Text {
    text: String,
    origin: SourceKind,
    pub has_first_format: bool,
}

/// Larger data from a ConfigMap travels in a Secret too, since every role caches each machine whole.
const INLINE_LIMIT: usize = 4 * 1024;

/// Puts the rendered text, or a reference to it, in `machine`. Returns what the Secret must hold.
pub fn deliver(
    text: Option<Text>,
    spec: &VirtualMachineSpec,
    pin: &Pin,
    machine: &mut Blueprint,
) -> Result<Option<String>, Problem> {
    let Some(Text { text, origin, has_first_format }) = text else { return Ok(None) };
    let placeholders = Placeholders::new(&pin.identity.name, build::first_address(spec, machine));
    let rendered = match spec.user_data.as_ref().and_then(|source| source.substitute) {
        Some(false) => text,
        _ if has_first_format => placeholders.substitute_as_first_format(&text)?,
        _ => placeholders.substitute(&text)?,
    };
    let is_public = origin == SourceKind::ConfigMap;
    if is_public && (rendered.len() <= INLINE_LIMIT || has_first_format) {
        machine.settings.user_data = Some(rendered);
        return Ok(None);
    }
    machine.settings.retain_user_data |= is_public;
    machine.settings.user_data_secret_ref = Some(KeyRef { name: secret_name(pin), key: None });
    Ok(Some(rendered))
}

pub fn changed() -> Problem {
    Problem::new(
        Reason::NotApplied,
        "the user data has changed, but a guest is given it only when the VM is made",
    )
}

fn secret_name(pin: &Pin) -> String {
    format!("{}user-data", pin.identity.file_prefix())
}

impl Pass<'_> {
    /// Whether the VM was given its user data by the rules of format 1. Rendering it by today's
    /// would make data that nobody has edited look changed.
    pub(super) fn has_first_format_user_data(&self, traces: &Traces) -> bool {
        let of_machine =
            self.findings.machine.as_ref().and_then(|machine| machine.meta.annotations.as_ref());
        let mut annotations = [self.vm.annotations()].into_iter().chain(of_machine);
        traces.provider_id.is_some()
            && self.vm.spec.user_data.is_some()
            && annotations.any(|all| {
                all.contains_key(annotation::USER_DATA_FORMAT) || stored::has_first_format(all)
            })
    }

    /// The inner error is the user's to mend, and does not stop a VM that already exists.
    pub(super) async fn read_user_data(&self) -> Result<Result<Option<Text>, Problem>, Stop> {
        let source = self.vm.spec.user_data.as_ref();
        let secret =
            source.and_then(|source| Some((SourceKind::Secret, source.secret_ref.as_ref()?)));
        let config_map = source
            .and_then(|source| Some((SourceKind::ConfigMap, source.config_map_ref.as_ref()?)));
        let Some((origin, KeyRef { name, key })) = secret.or(config_map) else {
            return Ok(Ok(None));
        };

        let logs_in = |provider: &Provider| {
            provider.metadata.namespace == self.vm.metadata.namespace && provider.logs_in_with(name)
        };
        if origin == SourceKind::Secret && self.context.providers.find(logs_in).is_some() {
            return Ok(Err(user_data::credentials_refused(name)));
        }
        let content = self.context.sources.read(&self.vm, origin, name).await?;
        let text = user_data::from_object(
            &format!("{origin:?} {name}"),
            content.as_ref().map(|content| &content.data),
            key.as_deref(),
        );
        Ok(text.map(|text| Some(Text { text, origin, has_first_format: false })))
    }

    pub(super) async fn write_secret(
        &mut self,
        pin: &Pin,
        machine: &MachineView,
        text: String,
    ) -> Result<(), Stop> {
        let name = secret_name(pin);
        let stored = self.context.sources.read(&self.vm, SourceKind::Secret, &name).await?;
        let mut bytes = text.into_bytes();
        if let Some(stored) = &stored {
            let delivered = stored.data.get(key::USER_DATA);
            // Once the VM exists, the Secret is the record of what it was given.
            if let Some(delivered) = delivered
                .filter(|delivered| **delivered != bytes && machine.traces.provider_id.is_some())
            {
                self.findings.review.not_applied.push(changed());
                bytes.clone_from(delivered);
            }
            if delivered == Some(&bytes) && stored.owner_uids == [machine.as_owner.uid.as_str()] {
                return Ok(());
            }
        }
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name, "labels": {label::OWNED_BY: shorten(&self.name, 63)}, "ownerReferences": [machine.as_owner]},
            "data": {key::USER_DATA: ByteString(bytes)},
        });
        let role = &self.context.role;
        let params = PatchParams::apply(&role.field_manager).force();
        role.api::<Secret>(&self.namespace).patch(&name, &params, &Patch::Apply(secret)).await?;
        Ok(())
    }
}
