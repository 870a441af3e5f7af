//! An item of someone's Content Library as an image. The item is only ever read.

use banlieue_api::common::Provisioning;
use banlieue_provider::{ImageLookup, ImportRequest, Original};
use serde_json::{Value, json};

use super::library::{self, ITEM, text};
use super::ova;
use super::place::Place;
use crate::soap::{Client, Ref};
use crate::watch::VCenter;
use crate::{Result, rest, template};

/// `reference` is `LIBRARY/ITEM`.
pub async fn look_up(vcenter: &VCenter, reference: &str) -> Result<ImageLookup> {
    let client = &vcenter.soap;
    let item = match &find(client, reference).await?[..] {
        [item] => item.clone(),
        [] => {
            return Ok(ImageLookup::Missing(format!(
                "there is no Content Library item {reference}; write LIBRARY/ITEM, and give the user Read-only as a global permission"
            )));
        }
        _ => {
            return Ok(ImageLookup::Missing(format!(
                "several libraries have the item {reference}; rename one"
            )));
        }
    };
    let id = text(&item["id"]);
    Ok(match item["type"].as_str().unwrap_or_default() {
        // Each deployment unpacks the disks again, so VMs are cloned from one that is kept as a template.
        "ovf" => ImageLookup::ToCopy(Original { id, version: text(&item["content_version"]) }),
        "vm-template" => {
            let info = client.rest_get(&format!("/vcenter/vm-template/library-items/{id}")).await?;
            let inventory = vcenter.inventory();
            match inventory.vms.get(&Ref::new("VirtualMachine", &text(&info["vm_template"]))) {
                Some(vm) => template::look_up(&inventory, &inventory.vm_path(&vm.object).1),
                None => ImageLookup::Missing(format!(
                    "the VM template of {reference} is not in the inventory; synchronize the library, or give the user a role on the template"
                )),
            }
        }
        other => ImageLookup::Unsupported(format!(
            "{reference} is of the type {other}; name an OVF template or a VM template"
        )),
    })
}

/// Both names may have slashes in them, so each slash is tried as the one between.
async fn find(client: &Client, reference: &str) -> Result<Vec<Value>> {
    let mut found = Vec::new();
    for (at, _) in reference.match_indices('/').filter(|(at, _)| *at > 0) {
        let (library, name) = (&reference[..at], &reference[at + 1..]);
        let libraries = client
            .rest_post("content/library?~action=find", json!({"spec": {"name": library}}))
            .await?;
        for library in rest::ids(&libraries) {
            let spec = json!({"spec": {"library_id": library, "name": name}});
            for id in rest::ids(&client.rest_post(&format!("{ITEM}?~action=find"), spec).await?) {
                found.push(client.rest_get(&format!("{ITEM}/id:{id}")).await?);
            }
        }
    }
    // vCenter's search ignores case.
    found.retain(|item| reference.ends_with(&format!("/{}", text(&item["name"]))));
    Ok(found)
}

pub(super) async fn deploy(
    vcenter: &VCenter,
    import_request: &ImportRequest,
    place: &Place,
    item: &str,
) -> Result<Ref> {
    let client = &vcenter.soap;
    let packed = client.rest_get(&format!("{ITEM}/id:{item}")).await?["size"].as_u64().unwrap_or(0);
    // vCenter tells only the size of the packed disks, so that of a thick one is known only if it is given.
    let disk =
        import_request.template().disk.filter(|disk| disk.provisioning != Provisioning::Thin);
    let thick = u64::from(disk.and_then(|disk| disk.size).unwrap_or(0)) << 30;
    place.check_room(vcenter, import_request, packed.max(thick)).await?;
    let path = format!("vcenter/ovf/library-item/id:{item}?~action=filter");
    let summary = client.rest_post(&path, json!({"target": library::target(place)})).await?;
    let networks = Vec::from_iter(rest::ids(&summary["networks"]).map(String::from));
    let this =
        library::deploy_item(client, place, item, &networks, ova::provisioning(import_request))
            .await?;
    ova::refit(vcenter, import_request, place, this).await
}
