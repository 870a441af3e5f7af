//! One cluster, or one host outside any, and what its hosts reach. Pure.

use banlieue_api::infrastructure::vsphere::{DatastoreChoice, PortGroup};
use banlieue_api::provider::Provider;
use banlieue_provider::{StorageFacts, StorageSelector, failure};

use crate::Result;
use crate::discover::failure_domain_name;
use crate::inventory::Inventory;
use crate::memberships::Memberships;
use crate::soap::{Object, Ref, Xml, el};
use crate::storage_policy::profile;

pub const CLUSTER: &str = "ClusterComputeResource";
pub const DISTRIBUTED: &str = "DistributedVirtualPortgroup";

#[derive(Clone)]
pub struct HostCluster<'a> {
    pub inventory: &'a Inventory,
    pub datacenter: &'a Object,
    pub cluster: &'a Object,
    /// Those that take VMs.
    pub hosts: Vec<&'a Object>,
}

#[derive(Clone)]
pub struct Datastore {
    pub this: Ref,
    pub facts: StorageFacts,
    /// As it is written between brackets in a path.
    pub path_name: String,
    /// The datastore cluster that it is in.
    pub pod: Option<Ref>,
    /// The field that asks for the storage policy that it was chosen by.
    pub profile: Option<Xml>,
}

pub fn is_connected(host: &Object) -> bool {
    host.text("runtime.connectionState") == "connected"
}

pub fn is_accessible(datastore: &Object) -> bool {
    datastore.get("summary").is_some_and(|summary| summary.text_at("accessible") == "true")
}

impl<'a> HostCluster<'a> {
    pub fn all(inventory: &'a Inventory) -> impl Iterator<Item = Self> {
        inventory.all(CLUSTER).chain(inventory.all("ComputeResource")).filter_map(move |cluster| {
            let hosts = inventory.children("HostSystem", &cluster.this);
            let hosts = hosts
                .filter(|host| is_connected(host) && !host.is("runtime.inMaintenanceMode"))
                .collect();
            Some(Self { inventory, datacenter: inventory.datacenter_of(cluster)?, cluster, hosts })
        })
    }

    /// Those that are failure domains. Beside clusters, a lone host is often a witness or runs vCenter
    /// itself, so there it counts only if the Provider names it.
    pub fn used(
        inventory: &'a Inventory,
        provider: Option<&'a Provider>,
    ) -> impl Iterator<Item = Self> {
        let has_clusters = inventory.all(CLUSTER).next().is_some();
        Self::all(inventory).filter(move |site| {
            let mut named = provider.iter().flat_map(|it| &it.spec.failure_domain_name_overrides);
            site.cluster.this.kind == CLUSTER
                || !has_clusters
                || named.any(|it| {
                    it.zone.datacenter == site.datacenter.name()
                        && it.zone.cluster == site.cluster.name()
                })
        })
    }

    pub fn named(inventory: &'a Inventory, datacenter: &str, cluster: &str) -> Result<Self> {
        let mut sites = Self::all(inventory)
            .filter(|site| site.datacenter.name() == datacenter && site.cluster.name() == cluster);
        match (sites.next(), sites.next()) {
            (Some(site), None) => Ok(site),
            (None, _) => Err(failure!(
                MissingReference,
                "there is no cluster {cluster} in datacenter {datacenter}"
            )),
            _ => Err(failure!(
                MissingReference,
                "the cluster {cluster} in datacenter {datacenter} is ambiguous; rename one"
            )),
        }
    }

    pub fn failure_domain(&self, provider: &Provider) -> String {
        failure_domain_name(provider, &self.datacenter.name(), &self.cluster.name())
    }

    /// The cluster as if it had only this host.
    pub fn only(&self, host: &'a Object) -> Self {
        Self { hosts: vec![host], ..*self }
    }

    /// What some host has in one of its lists.
    pub fn reached(&self, list: &str) -> Vec<&'a Object> {
        let mut references: Vec<_> =
            self.hosts.iter().flat_map(|host| host.list(list)).map(Xml::reference).collect();
        references.sort();
        references.dedup();
        references.iter().filter_map(|this| self.inventory.get(this)).collect()
    }

    pub fn datastores(
        &self,
        choice: &DatastoreChoice,
        memberships: &Memberships,
    ) -> Result<Vec<Datastore>> {
        let selector =
            choice.datastore_selector.as_deref().map(StorageSelector::parse).transpose()?;
        let is_named = self.naming(choice, memberships)?;
        let policy = memberships.policy(choice)?;
        let mut matching = Vec::new();
        for object in self.reached("datastore") {
            let Some(summary) = object.get("summary") else { continue };
            if !is_accessible(object)
                || !["", "normal"].contains(&summary.text_at("maintenanceMode"))
            {
                continue;
            }
            let facts = StorageFacts {
                name: object.name(),
                kind: summary.text_at("type").into(),
                shared: summary.text_at("multipleHostAccess") == "true",
                total_bytes: summary.parsed("capacity").unwrap_or(0),
                free_bytes: summary.parsed("freeSpace").unwrap_or(0),
            };
            if is_named(object)
                && policy.as_ref().is_none_or(|policy| policy.datastores.contains(&object.this.id))
                && selector.as_ref().map_or(Ok(true), |selector| selector.matches(&facts))?
            {
                matching.push(Datastore {
                    this: object.this.clone(),
                    path_name: object.text("name").into(),
                    pod: object.reference("parent").filter(|parent| parent.kind == "StoragePod"),
                    profile: policy.as_ref().map(|policy| profile(&policy.id)),
                    facts,
                });
            }
        }
        Ok(matching)
    }

    /// Tells whether a datastore, or its cluster, has the choice's name and tag.
    fn naming(
        &self,
        choice: &DatastoreChoice,
        memberships: &Memberships,
    ) -> Result<impl Fn(&Object) -> bool> {
        let holders = memberships.holders(choice)?;
        Ok(move |datastore: &Object| {
            let parent = self.inventory.ancestors(datastore).next();
            [datastore].into_iter().chain(parent.filter(|it| it.this.kind == "StoragePod")).any(
                |it| {
                    choice.datastore.as_ref().is_none_or(|name| *name == it.name())
                        && holders.as_ref().is_none_or(|holders| holders.contains(&it.this))
                },
            )
        })
    }

    /// The datastores of all its hosts, also of those that take no VMs.
    pub fn mounted(&self) -> Vec<&'a Object> {
        let hosts = self.inventory.children("HostSystem", &self.cluster.this).collect();
        Self { hosts, ..self.clone() }.reached("datastore")
    }

    /// Each datastore that `choices` can have given, whatever a selector or a policy says of it now.
    pub fn ever_chosen(
        &self,
        choices: &[&DatastoreChoice],
        memberships: &Memberships,
    ) -> Vec<&'a Object> {
        // A tag that has been deleted rules nothing out.
        let namings: Vec<_> =
            choices.iter().map(|choice| self.naming(choice, memberships).ok()).collect();
        let mut datastores = self.mounted();
        datastores.retain(|it| {
            namings.iter().any(|naming| naming.as_ref().is_none_or(|is_named| is_named(it)))
        });
        datastores
    }

    /// The emptiest that matches.
    pub fn datastore(
        &self,
        choice: &DatastoreChoice,
        memberships: &Memberships,
    ) -> Result<Datastore> {
        let emptiest = self
            .datastores(choice, memberships)?
            .into_iter()
            .max_by_key(|datastore| datastore.facts.free_bytes);
        emptiest.map_or_else(|| self.lacks(&format!("datastore for {:?}", choice.target())), Ok)
    }

    fn lacks<T>(&self, what: &str) -> Result<T> {
        Err(failure!(
            MissingReference,
            "no working host of cluster {} has a {what}",
            self.cluster.name()
        ))
    }

    pub fn network(&self, wanted: &PortGroup) -> Result<&'a Object> {
        let mut found = self.reached("network");
        found.retain(|network| is_port_group(self.inventory, network, wanted));
        match found[..] {
            [network]
                if network.this.kind == DISTRIBUTED
                    && switch_of(self.inventory, network).is_none() =>
            {
                Err(failure!(
                    MissingReference,
                    "the user cannot see the switch of port group {}; give it Read-only there",
                    wanted.port_group
                ))
            }
            [network] => Ok(network),
            [] => self.lacks(&format!("network for {:?}", wanted.target())),
            _ => {
                let places: Vec<_> = found
                    .iter()
                    .map(|network| {
                        switch_of(self.inventory, network)
                            .map_or("a standard switch".into(), Object::name)
                    })
                    .collect();
                Err(failure!(
                    MissingReference,
                    "the port group {} is ambiguous in cluster {}, where it is on {}; name it as distributedPortGroup, with its switch, or rename one",
                    wanted.port_group,
                    self.cluster.name(),
                    places.join(" and ")
                ))
            }
        }
    }

    /// `path` is below the cluster's root pool.
    pub fn resource_pool(&self, path: Option<&str>) -> Result<Ref> {
        let root = self.cluster.reference("resourcePool");
        let names = path.unwrap_or_default().split('/').filter(|name| !name.is_empty());
        let child = |parent: Ref, name: &str| {
            let found =
                self.inventory.children("ResourcePool", &parent).find(|pool| pool.name() == name);
            found.map(|pool| pool.this.clone())
        };
        let below = |skipped| names.clone().skip(skipped).try_fold(root.clone()?, child);
        // People also copy the path from tools that show the root pool.
        let found =
            below(0).or_else(|| below(names.clone().position(|name| name == "Resources")? + 1));
        found.ok_or_else(|| {
            failure!(
                MissingReference,
                "cluster {} has no resource pool {}; create it",
                self.cluster.name(),
                path.unwrap_or_default()
            )
        })
    }
}

fn switch_of<'a>(inventory: &'a Inventory, network: &Object) -> Option<&'a Object> {
    inventory.get(&network.reference("config.distributedVirtualSwitch")?)
}

pub fn is_port_group(inventory: &Inventory, network: &Object, wanted: &PortGroup) -> bool {
    network.name() == wanted.port_group
        && (!wanted.distributed || network.this.kind == DISTRIBUTED)
        && wanted.switch.as_ref().is_none_or(|name| {
            switch_of(inventory, network).is_some_and(|switch| switch.name() == *name)
        })
}

/// What plugs an interface into `network`.
pub fn backing(inventory: &Inventory, network: &Object) -> Xml {
    let backing = |kind| el("backing").typed(&format!("VirtualEthernetCard{kind}BackingInfo"));
    match (network.this.kind.as_str(), network.get("summary")) {
        (DISTRIBUTED, _) => {
            let switch = switch_of(inventory, network).map_or("", |switch| switch.text("uuid"));
            backing("DistributedVirtualPort").child(
                el("port").with("switchUuid", switch).with("portgroupKey", network.text("key")),
            )
        }
        (_, Some(summary)) => backing("OpaqueNetwork")
            .with("opaqueNetworkId", summary.text_at("opaqueNetworkId"))
            .with("opaqueNetworkType", summary.text_at("opaqueNetworkType")),
        _ => backing("Network").with("deviceName", network.name()).to("network", &network.this),
    }
}

/// The network that an interface is plugged into.
pub fn network_of<'a>(inventory: &'a Inventory, nic: &Xml) -> Option<&'a Object> {
    if let Some(key) = nic.at("backing.port.portgroupKey") {
        return inventory.all(DISTRIBUTED).find(|network| network.text("key") == key.text);
    }
    if let Some(id) = nic.at("backing.opaqueNetworkId") {
        return inventory.all("OpaqueNetwork").find(|network| {
            network.get("summary").is_some_and(|it| it.text_at("opaqueNetworkId") == id.text)
        });
    }
    inventory.get(&nic.at("backing.network")?.reference())
}
