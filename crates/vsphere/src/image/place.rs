//! Where a zone's template is created.

use banlieue_api::image::TemplateNic;
use banlieue_api::infrastructure::vsphere::{DatastoreChoice, PortGroup};
use banlieue_api::names::location;
use banlieue_api::provider::FailureDomain;
use banlieue_provider::{ImportRequest, bail};

use crate::Result;
use crate::create::folder;
use crate::location::check_room;
use crate::memberships::Memberships;
use crate::site::{Datastore, HostCluster, backing};
use crate::soap::{Ref, Xml};
use crate::watch::VCenter;

pub struct Place {
    /// The working name.
    pub name: String,
    pub note: String,
    pub datacenter_path: String,
    pub folder: Ref,
    pub pool: Ref,
    pub host: Ref,
    pub datastore: Datastore,
    /// Never empty.
    pub interfaces: Vec<Interface>,
}

pub struct Interface {
    pub wanted: TemplateNic,
    pub network: Ref,
    pub backing: Xml,
}

impl Place {
    /// Also makes the folder.
    pub async fn find(
        vcenter: &VCenter,
        import_request: &ImportRequest,
        zone: &FailureDomain,
        name: String,
    ) -> Result<Self> {
        let choice = DatastoreChoice::from_target(import_request.storage_in(zone, None)?)?;
        let memberships = Memberships::read(vcenter, std::slice::from_ref(&choice)).await?;
        let mut place = {
            let inventory = vcenter.inventory();
            let location = zone.location();
            let [datacenter, cluster] = [location::DATACENTER, location::CLUSTER]
                .map(|key| location.get(key).map_or("", String::as_str));
            let site = HostCluster::named(&inventory, datacenter, cluster)?;
            let on = |site: &HostCluster<'_>| -> Result<Self> {
                Ok(Self {
                    name: name.clone(),
                    note: super::note::new(import_request),
                    datacenter_path: inventory.path_of(site.datacenter),
                    folder: site.datacenter.reference("vmFolder").unwrap_or_default(),
                    pool: site.resource_pool(None)?,
                    host: site.hosts.first().map(|host| host.this.clone()).unwrap_or_default(),
                    datastore: site.datastore(&choice, &memberships)?,
                    interfaces: interfaces(site, import_request, zone)?,
                })
            };
            on(&site)?;
            let Some(place) = site.hosts.iter().find_map(|host| on(&site.only(host)).ok()) else {
                bail!(
                    MissingReference,
                    "no one host of cluster {cluster} has the template's datastore and networks"
                );
            };
            place
        };
        let path =
            format!("{}/{}", import_request.template().root_folder.unwrap_or_default(), zone.name);
        place.folder = folder(vcenter, &path, &place.folder).await?;
        Ok(place)
    }

    /// Fails if writing `bytes` would take the datastore below its reserve.
    pub async fn check_room(
        &self,
        vcenter: &VCenter,
        import_request: &ImportRequest,
        bytes: u64,
    ) -> Result<()> {
        check_room(
            vcenter,
            &import_request.provider,
            std::slice::from_ref(&self.datastore.this),
            bytes,
        )
        .await
    }
}

fn interfaces(
    site: &HostCluster<'_>,
    import_request: &ImportRequest,
    zone: &FailureDomain,
) -> Result<Vec<Interface>> {
    let classes = import_request
        .provider
        .spec
        .capabilities
        .network_classes
        .iter()
        .map(|class| &class.mapping);
    let usual = classes
        .filter(|class| zone.attributes.available_network_classes.contains(&class.name))
        .find_map(|class| class.target_in(zone));
    let connect = |wanted: TemplateNic| {
        let port_group = match (wanted.network.clone(), usual) {
            (Some(port_group), _) => PortGroup { port_group, distributed: false, switch: None },
            (None, Some(target)) => PortGroup::from_target(target)?,
            (None, None) => {
                bail!(
                    MissingReference,
                    "no network class works here; name a port group in template.network"
                );
            }
        };
        let network = site.network(&port_group)?;
        Ok(Interface {
            wanted,
            network: network.this.clone(),
            backing: backing(site.inventory, network),
        })
    };
    let wanted = Some(import_request.template().network).filter(|given| !given.is_empty());
    wanted.unwrap_or_else(|| vec![TemplateNic::default()]).into_iter().map(connect).collect()
}
