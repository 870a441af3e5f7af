//! An OVA's way through a Content Library, for a provider that reaches vCenter and not its hosts.

use std::time::{Duration, Instant};

use banlieue_provider::{During, ImageRevision, ImportRequest, bail, task_poll, unless_gone};
use reqwest::Method;
use serde_json::{Value, json};

use super::Stored;
use super::ova::Ova;
use super::place::Place;
use crate::Result;
use crate::soap::{Client, Ref};

const LIBRARY: &str = "banlieue";
pub const ITEM: &str = "content/library/item";
/// vCenter answers only when it has copied the disks.
const DEPLOYMENT: Duration = Duration::from_secs(4 * 3600);

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

async fn find(client: &Client) -> Result<Option<String>> {
    let found = client
        .rest_post(
            "content/library?~action=find",
            json!({"spec": {"name": LIBRARY, "type": "LOCAL"}}),
        )
        .await?;
    Ok(found.get(0).map(text))
}

/// An item is needed only until it is deployed.
pub async fn leftovers(
    client: &Client,
    import_request: &ImportRequest,
) -> Result<Vec<ImageRevision<Stored>>> {
    let Some(library) = find(client).await? else { return Ok(Vec::new()) };
    let items = client.rest_get(&format!("{ITEM}?library_id={library}")).await?;
    let mut found = Vec::new();
    for item in items.as_array().into_iter().flatten().map(text) {
        let Some(read) = unless_gone(client.rest_get(&format!("{ITEM}/id:{item}")).await)? else {
            continue;
        };
        let name = text(&read["name"]);
        if let Some((id, _)) = import_request.split(&name) {
            found.push(ImageRevision {
                installation: super::note::installation_in(&text(&read["description"])),
                id: id.into(),
                finished: false,
                reference: name,
                zones: Vec::new(),
                folder: None,
                stored: Stored::Item(item),
            });
        }
    }
    Ok(found)
}

pub async fn delete(client: &Client, item: &str) -> Result<()> {
    unless_gone(client.rest(Method::DELETE, &format!("{ITEM}/id:{item}")).await).map(drop)
}

pub async fn deploy(client: &Client, place: &Place, ova: &Ova, provisioning: &str) -> Result<Ref> {
    let item = upload(client, place, ova).await.during("upload to the Content Library")?;
    let this = deploy_item(client, place, &item, &ova.networks, provisioning).await?;
    delete(client, &item).await.map(|()| this)
}

pub fn target(place: &Place) -> Value {
    json!({"resource_pool_id": place.pool.id, "host_id": place.host.id, "folder_id": place.folder.id})
}

/// `networks` are what the item's descriptor calls its networks.
pub async fn deploy_item(
    client: &Client,
    place: &Place,
    item: &str,
    networks: &[String],
    provisioning: &str,
) -> Result<Ref> {
    let mappings: Vec<_> = networks
        .iter()
        .map(|name| json!({"key": name, "value": place.interfaces[0].network.id}))
        .collect();
    let request = json!({
        "target": target(place),
        "deployment_spec": {
            "name": place.name, "annotation": place.note, "accept_all_EULA": true, "network_mappings": mappings,
            "default_datastore_id": place.datastore.this.id, "storage_provisioning": provisioning,
        },
    });
    let path = format!("vcenter/ovf/library-item/id:{item}?~action=deploy");
    let outcome = client
        .logged_in(|| {
            client.route(Method::POST, &path).timeout(DEPLOYMENT).body(request.to_string())
        })
        .await?;
    if outcome["succeeded"] != true {
        let error = &outcome["error"]["errors"][0];
        let cause = text(&error["error"]["messages"][0]["default_message"])
            + &text(&error["message"]["default_message"]);
        bail!(Invalid, "cannot deploy from the Content Library: {cause}");
    }
    Ok(Ref::new("VirtualMachine", &text(&outcome["resource_id"]["id"])))
}

async fn upload(client: &Client, place: &Place, ova: &Ova) -> Result<String> {
    let create = async |path: &str, spec: Value| {
        client.rest_post(path, json!({"create_spec": spec})).await.map(|id| text(&id))
    };
    let backing = json!({"type": "DATASTORE", "datastore_id": place.datastore.this.id});
    let library = match find(client).await? {
        Some(library) => library,
        None => {
            create(
                "content/local-library",
                json!({"name": LIBRARY, "type": "LOCAL", "storage_backings": [backing]}),
            )
            .await?
        }
    };
    let item = json!({"library_id": library, "name": place.name, "description": place.note, "type": "ovf"});
    let item = create(ITEM, item).await?;
    let session =
        create(&format!("{ITEM}/update-session"), json!({"library_item_id": item})).await?;
    // vCenter would hold a certificate against its own list of trust.
    for (name, file) in ova.files.iter().filter(|(name, _)| !name.ends_with(".cert")) {
        let spec = json!({"file_spec": {"name": name, "source_type": "PUSH", "size": file.length}});
        let added = client
            .rest_post(&format!("{ITEM}/updatesession/file/id:{session}?~action=add"), spec)
            .await?;
        // It gives its own idea of its name, which we may not reach or trust.
        let Ok(given) = url::Url::parse(&text(&added["upload_endpoint"]["uri"])) else {
            bail!(Invalid, "vCenter gives no address for the file");
        };
        let url = format!(
            "{}{}",
            client.url.origin().ascii_serialization(),
            &given[url::Position::BeforePath..]
        );
        client.logged_in(|| file.attach(client.http.put(&url), "", "")).await?;
    }
    let path = format!("{ITEM}/update-session/id:{session}");
    let started = Instant::now();
    client.rest_action(&path, "complete").await?;
    loop {
        let report = client.rest_get(&path).await?;
        match report["state"].as_str() {
            Some("DONE") => return Ok(item),
            Some("ACTIVE") => tokio::time::sleep(task_poll(started.elapsed())).await,
            _ => {
                bail!(
                    Invalid,
                    "vCenter gave it up: {}",
                    text(&report["error_message"]["default_message"])
                );
            }
        }
    }
}
