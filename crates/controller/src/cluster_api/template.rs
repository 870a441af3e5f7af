//! Reports on a machine template what its machines will offer.

use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::common::OsFamily;
use banlieue_api::infrastructure::template::{MachineTemplate, NodeInfo, TemplateStatus};
use banlieue_runtime::{Error, Next};
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;

use super::BackendContext;

pub(super) async fn reconcile<M: Machine>(
    template: Arc<M::Template>,
    shared: Arc<BackendContext<M>>,
) -> Result<Next, Error> {
    let context = &shared.context;
    let mut template = (*template).clone();
    if !context.serves(&template) {
        return Ok(Next::OnChange);
    }
    let blueprint = template.machine().blueprint();
    let settings = &blueprint.settings;
    let image = settings
        .image_ref
        .as_ref()
        .and_then(|image| context.images.get(&ObjectRef::new(&image.name)));
    let node_info = NodeInfo {
        architecture: image.as_ref().map(|image| image.spec.architecture).or(settings.architecture),
        operating_system: match image.map_or(settings.os_family, |image| image.spec.os_family) {
            OsFamily::Linux => Some("linux".into()),
            OsFamily::Windows => Some("windows".into()),
            OsFamily::Bsd | OsFamily::Other => None,
        },
    };
    let capacity = [
        ("cpu".into(), blueprint.cpus.to_string()),
        ("memory".into(), format!("{}Mi", settings.memory_mib)),
    ];
    let status = TemplateStatus { capacity: capacity.into(), node_info };
    if template.status_mut().replace(status.clone()) != Some(status) {
        context
            .manager
            .replace_status(
                &context.manager.api(&template.namespace().unwrap_or_default()),
                &template,
            )
            .await?;
    }
    Ok(Next::OnChange)
}
