//! How far a Windows guest is with its customization. VMware Tools run long before that is done.

use banlieue_api::common::GuestAgent;
use banlieue_provider::Customization;

use crate::Result;
use crate::own_vm::OwnVm;

const INFO: &str = "guest.customizationInfo";

/// `None` once it has succeeded, for other guests, and where vCenter is too old to tell.
pub async fn unfinished(own: OwnVm<'_>) -> Result<Option<Customization>> {
    let soap = &own.vcenter.soap;
    if own.scope.blueprint.settings.guest_agent != GuestAgent::Sysprep
        || !soap.session().await?.reports_customization()
    {
        return Ok(None);
    }
    let vm = soap.read(own.this, &[INFO]).await?;
    Ok(vm.get(INFO).and_then(|info| match info.text_at("customizationStatus") {
        "TOOLSDEPLOYPKG_PENDING" | "TOOLSDEPLOYPKG_RUNNING" => Some(Customization::Running),
        "TOOLSDEPLOYPKG_FAILED" => Some(Customization::Failed(info.text_at("errorMsg").into())),
        _ => None,
    }))
}
