//! The datastore that a path is on, and whether it can be looked into and written to.

use banlieue_api::provider::Provider;
use banlieue_provider::{bail, check_reserve};

use crate::devices::{datastore_in, relative, split_path};
use crate::discover::failure_domain_name;
use crate::inventory::Inventory;
use crate::site::{HostCluster, is_accessible};
use crate::soap::{Object, Ref, Xml};
use crate::watch::VCenter;
use crate::{MachineScope, Result};

/// A datastore, with what vCenter's calls on its files need.
#[derive(Clone)]
pub struct Location {
    pub datacenter: Ref,
    pub datacenter_path: String,
    pub datastore: Ref,
    /// As it is written between brackets in a path.
    pub name: String,
    /// Its URL, if its disks and top-level directories are objects. Deleting one of those as a file
    /// fails, or leaves the object behind.
    object_store: Option<String>,
}

/// The failure domain that the machine's spec names.
pub fn domain_of(scope: &MachineScope<'_>) -> String {
    let spec = &scope.machine.spec;
    failure_domain_name(scope.provider, &spec.datacenter, &spec.cluster)
}

/// A file that is not found on an inaccessible datastore may well exist.
pub fn check_accessible(datastore: &Object) -> Result<()> {
    if is_accessible(datastore) {
        return Ok(());
    }
    bail!(Unreachable, "the datastore {} is inaccessible; fix it, or unmount it", datastore.name())
}

/// Fails with `OutOfCapacity` if writing `bytes` would take one of the datastores below its reserve.
pub async fn check_room(
    vcenter: &VCenter,
    provider: &Provider,
    datastores: &[Ref],
    bytes: u64,
) -> Result<()> {
    // The watch's figures lag.
    for datastore in vcenter.soap.read_all(datastores, &["name", "summary"]).await? {
        check_accessible(&datastore)?;
        let figure = |field| datastore.get("summary").and_then(|it| it.parsed(field)).unwrap_or(0);
        let name = format!("the datastore {}", datastore.name());
        check_reserve(provider, name, ["capacity", "freeSpace"].map(figure), bytes)?;
    }
    Ok(())
}

impl Location {
    pub fn new(site: &HostCluster<'_>, datastore: &Object) -> Self {
        let summary = datastore.get("summary");
        let has_objects = |it: &&Xml| ["vsan", "VVOL"].contains(&it.text_at("type"));
        Self {
            object_store: summary.filter(has_objects).map(|it| it.text_at("url").into()),
            datacenter: site.datacenter.this.clone(),
            datacenter_path: site.inventory.path_of(site.datacenter),
            datastore: datastore.this.clone(),
            name: datastore.text("name").into(),
        }
    }

    /// Finds the datastore of `path` in a failure domain. If that was renamed or removed, the only
    /// datastore of the name serves. Fails if the datastore is inaccessible.
    pub fn of(
        inventory: &Inventory,
        provider: &Provider,
        domain: &str,
        path: &str,
    ) -> Result<Option<Self>> {
        let (home, others): (Vec<_>, Vec<_>) = HostCluster::used(inventory, Some(provider))
            .partition(|site| site.failure_domain(provider) == domain);
        let sites = if home.is_empty() { others } else { home };
        let mut found: Vec<_> = sites
            .iter()
            .flat_map(|site| site.mounted().into_iter().map(move |datastore| (site, datastore)))
            .filter(|(_, datastore)| datastore.text("name") == datastore_in(path))
            .collect();
        found.dedup_by_key(|(_, datastore)| datastore.this.clone());
        match found[..] {
            [(site, datastore)] => {
                check_accessible(datastore).map(|()| Some(Self::new(site, datastore)))
            }
            _ => Ok(None),
        }
    }

    pub fn path(&self, relative: &str) -> String {
        format!("[{}] {relative}", self.name)
    }

    pub async fn delete_file(&self, vcenter: &VCenter, path: &str) -> Result<()> {
        match self.object_store.is_some() && path.ends_with(".vmdk") {
            true => vcenter.soap.delete_disk(&self.datacenter, path).await,
            false => vcenter.soap.delete_path(&self.datacenter, path).await,
        }
    }

    /// For a directory at the top of the datastore.
    pub async fn delete_directory(&self, vcenter: &VCenter, path: &str) -> Result<()> {
        match &self.object_store {
            Some(url) => {
                let url = format!("{}/{}", url.trim_end_matches('/'), relative(path));
                vcenter.soap.delete_namespace(&self.datacenter, &url).await
            }
            None => vcenter.soap.delete_path(&self.datacenter, path).await,
        }
    }

    pub async fn has(&self, vcenter: &VCenter, path: &str) -> Result<bool> {
        let (directory, name) = split_path(path);
        let files = vcenter.soap.list_directory(&self.datastore, directory).await?;
        Ok(files.is_some_and(|files| files.iter().any(|file| file == name)))
    }
}
