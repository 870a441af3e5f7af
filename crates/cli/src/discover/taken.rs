//! What the cluster has already. Applying a manifest replaces the object of its name, so the names
//! that another hypervisor's objects have are not used again.

use std::time::Duration;

use anyhow::{Context, Result};
use banlieue_api::identity::tag;
use banlieue_api::image::VMImage;
use banlieue_api::provider::Provider;
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::{Value, json};

use crate::cluster::Flags;
use crate::names::Namer;

/// On an image: a hash of the endpoint that it was found on. The admission policy
/// `discovered-images` reads it too, for manifests that were printed with no cluster at hand.
const DISCOVERED_FROM: &str = "banlieue.io/discovered-from";
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Taken {
    images: Vec<VMImage>,
    /// The Provider of the name that is about to be used.
    pub provider: Option<Provider>,
}

impl Taken {
    pub async fn read(flags: &Flags, provider: &str) -> Result<Self> {
        let read = async {
            let cluster = flags.connect().await?;
            let images = cluster.manager.cluster_api().list(&ListParams::default()).await?.items;
            Ok(Self { images, provider: cluster.api().get_opt(provider).await? })
        };
        tokio::time::timeout(TIMEOUT, read).await.context("it did not answer in time")?
    }

    /// Names `image`, which has one source, so that applying it takes no source from another.
    pub fn fit(&self, mut image: Value, endpoint: &str, namer: &mut Namer) -> Value {
        let origin = tag(endpoint);
        let source = image["spec"]["sources"][0].clone();
        let plain = image["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let backend = source["providerClass"].as_str().unwrap_or_default();
        let mut name = namer.name(&plain);
        while let Some(other) = self.images.iter().find(|other| other.name_any() == name) {
            let mut spec = json!(other.spec);
            let is_from_here = other.annotations().get(DISCOVERED_FROM) == Some(&origin);
            let mut sources = spec["sources"].as_array_mut().into_iter().flatten();
            // An image that stands for this template already keeps all that users have added.
            if let Some(own) = sources.find(|own| {
                own["providerClass"] == backend && (is_from_here || own["ref"] == source["ref"])
            }) {
                own["ref"] = source["ref"].clone();
                image["spec"] = spec;
                break;
            }
            name = namer.name(&format!("{plain}-{backend}"));
        }
        image["metadata"] = json!({"name": name, "annotations": {DISCOVERED_FROM: origin}});
        image
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Discovers the template `debian` and applies it. Gives the image's name and all its refs.
    fn discover(taken: &mut Taken, endpoint: &str, backend: &str, reference: &str) -> String {
        let source = json!({"providerClass": backend, "kind": "Template", "ref": reference});
        let spec = json!({"osFamily": "linux", "osDistribution": "d", "osVersion": "1", "architecture": "amd64", "sources": [source]});
        let image = json!({"metadata": {"name": "debian"}, "spec": spec});
        let image: VMImage =
            serde_json::from_value(taken.fit(image, endpoint, &mut Namer::default())).unwrap();
        taken.images.retain(|other| other.name_any() != image.name_any());
        taken.images.push(image.clone());
        let refs = image.spec.sources.iter().map(|source| source.reference.clone());
        Vec::from_iter([image.name_any()].into_iter().chain(refs)).join(" ")
    }

    #[test]
    fn each_hypervisor_keeps_its_own_image_and_what_was_added_to_it() {
        let mut taken = Taken::default();
        assert_eq!(discover(&mut taken, "a", "proxmox", "9000"), "debian 9000");
        assert_eq!(discover(&mut taken, "b", "proxmox", "9001"), "debian-proxmox 9001");
        assert_eq!(discover(&mut taken, "c", "proxmox", "9002"), "debian-proxmox-2 9002");
        assert_eq!(discover(&mut taken, "d", "vsphere", "t"), "debian-vsphere t");

        let added = taken.images[3].spec.sources[0].clone();
        taken.images[0].spec.sources.push(added);
        assert_eq!(discover(&mut taken, "a", "proxmox", "9005"), "debian 9005 t");
        assert_eq!(discover(&mut taken, "b", "proxmox", "9001"), "debian-proxmox 9001");
    }
}
