//! The marks of volumes, which must last while no VM has the disk.
//!
//! A mark is the name of a directory in `banlieue-volumes`, since a directory can be created, renamed and
//! listed with the privileges that deleting needs anyway. For a disk that a Storage vMotion has taken
//! elsewhere, further directories inside the mark spell its path.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use banlieue_api::infrastructure::vsphere::DatastoreChoice;
use banlieue_api::provider::Provider;
use banlieue_provider::{BackendError, ErrorKind, MarkedVolume, VolumeMark, failure, unless};
use parking_lot::Mutex;

use crate::devices::{Devices, datastore_in, relative};
use crate::discover::memberships_of_classes;
use crate::inventory::Inventory;
use crate::location::{Location, check_accessible};
use crate::mark::listed_volumes;
use crate::memberships::Memberships;
use crate::site::HostCluster;
use crate::soap::Ref;
use crate::watch::VCenter;
use crate::{Result, volume};

const DIRECTORY: &str = "banlieue-volumes";
const MARK_PREFIX: &str = "banlieue-mark-";
/// Takes the place of `.vmdk` in a path inside a mark, so that no tool takes that for a disk.
const POINTER: &str = ".disk";
/// Each search is a task in vCenter, so those that seldom find anything new are spaced out.
const SEARCH_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Listings {
    /// The latest of each directory, by its datastore and its relative path.
    latest: Mutex<HashMap<(Ref, String), Listing>>,
    /// The marks that the reconciler knows of: those of the last [`list`], and those written since.
    reported: Mutex<HashSet<String>>,
    /// Why the last [`list`] had to skip a datastore, if it did.
    skipped: Mutex<Option<BackendError>>,
}

#[derive(Clone)]
struct Listing {
    location: Location,
    /// Empty also if the directory is not there.
    paths: Vec<String>,
    at: Instant,
}

/// Where a volume's disk is created, without the datastore.
pub fn usual_path(tag: &str) -> String {
    format!("{DIRECTORY}/banlieue-{tag}.vmdk")
}

impl Listing {
    async fn read(vcenter: &VCenter, location: &Location, directory: &str) -> Result<Self> {
        let paths = vcenter.soap.list_tree(&location.datastore, &location.path(directory)).await?;
        let paths = paths.unwrap_or_default();
        let key = (location.datastore.clone(), directory.into());
        let listing = Self { location: location.clone(), paths, at: Instant::now() };
        vcenter.listings.latest.lock().insert(key, listing.clone());
        Ok(listing)
    }

    fn latest(vcenter: &VCenter, datastore: &Ref, directory: &str) -> Option<Self> {
        vcenter.listings.latest.lock().get(&(datastore.clone(), directory.into())).cloned()
    }

    fn marks(&self) -> Result<Vec<VolumeMark>> {
        let names = self.paths.iter().filter(|it| it.starts_with(MARK_PREFIX) && !it.contains('/'));
        let parse = |name: &String| match VolumeMark::parse(name) {
            Some(mark) => Ok(mark),
            None => Err(failure!(
                Invalid,
                "{} is not a valid mark of a volume; restore its name, or delete it",
                self.location.path(&format!("{DIRECTORY}/{name}"))
            )),
        };
        names.map(parse).collect()
    }

    fn mentions(&self, text: &str) -> bool {
        self.paths.iter().any(|path| path.contains(text))
    }

    /// The mark's disk, if that exists. A look into another directory serves for `max_age`.
    async fn disk(
        &self,
        vcenter: &VCenter,
        mark: &VolumeMark,
        max_age: Duration,
    ) -> Result<Option<String>> {
        if self.paths.contains(&format!("banlieue-{}.vmdk", mark.tag)) {
            return Ok(Some(self.location.path(&usual_path(&mark.tag))));
        }
        let prefix = format!("{mark}/");
        for path in &self.paths {
            let Some(stem) = path.strip_prefix(&prefix).and_then(|it| it.strip_suffix(POINTER))
            else {
                continue;
            };
            let Some((directory, name)) = stem.rsplit_once('/') else { continue };
            let latest = Self::latest(vcenter, &self.location.datastore, directory);
            let listing = match latest.filter(|latest| latest.at.elapsed() < max_age) {
                Some(latest) => latest,
                None => Self::read(vcenter, &self.location, directory).await?,
            };
            if listing.paths.contains(&format!("{name}.vmdk")) {
                return Ok(Some(self.location.path(&format!("{stem}.vmdk"))));
            }
        }
        Ok(None)
    }
}

pub async fn list(vcenter: &VCenter, provider: &Provider) -> Result<Vec<MarkedVolume>> {
    vcenter.synced().await?;
    let memberships = memberships_of_classes(vcenter, provider).await?;
    let attached = attached(&vcenter.inventory(), provider);
    let mut found = BTreeMap::new();
    let mut seen = HashSet::new();
    let mut skipped = None;
    for (domain, location) in datastores(vcenter, provider, &memberships, &attached) {
        let access = vcenter.inventory().get(&location.datastore).map_or(Ok(()), check_accessible);
        let max_age = if access.is_ok() { SEARCH_INTERVAL } else { Duration::MAX };
        let listing = match Listing::latest(vcenter, &location.datastore, DIRECTORY) {
            Some(latest) if access.is_err() => latest,
            Some(latest) if latest.paths.is_empty() && latest.at.elapsed() < SEARCH_INTERVAL => {
                latest
            }
            None if access.is_err() && can_skip(provider, &location) => {
                skipped = access.err();
                continue;
            }
            _ => {
                access?;
                Listing::read(vcenter, &location, DIRECTORY).await?
            }
        };
        for mark in listing.marks()? {
            seen.insert(mark.to_string());
            let place = match attached.get(&mark.tag) {
                Some(place) => Some(place.clone()),
                None => listing.disk(vcenter, &mark, max_age).await?.map(|it| (domain.clone(), it)),
            };
            if let Some((failure_domain, backend_ref)) = place {
                found.insert(mark.tag.clone(), MarkedVolume { mark, failure_domain, backend_ref });
            }
        }
    }
    *vcenter.listings.reported.lock() = seen;
    *vcenter.listings.skipped.lock() = skipped;
    Ok(found.into_values().collect())
}

/// One inaccessible datastore must not hold up the volumes on the others. Those on it are safe,
/// since each change reaches for the disk first. But the Provider's list of unclaimed volumes must
/// be whole when it is first reported, and must not lose an entry later.
fn can_skip(provider: &Provider, location: &Location) -> bool {
    let mut unclaimed = provider.status.iter().flat_map(|status| &status.unclaimed_volumes);
    !provider.failure_domains().is_empty()
        && unclaimed.all(|volume| datastore_in(&volume.backend_ref) != location.name)
}

/// Fails if the last [`list`] skipped a datastore, which may have a new VMVolume's earlier disk.
pub fn check_none_skipped(vcenter: &VCenter) -> Result<()> {
    let skipped = vcenter.listings.skipped.lock().clone();
    skipped.map_or(Ok(()), |error| Err(error.during("look for an earlier disk")))
}

/// The failure domain and the file of each volume that a VM has, by its tag.
fn attached(inventory: &Inventory, provider: &Provider) -> HashMap<String, (String, String)> {
    let domains: HashMap<_, _> = HostCluster::all(inventory)
        .map(|site| (&site.cluster.this, site.failure_domain(provider)))
        .collect();
    let mut found = HashMap::new();
    for vm in inventory.vms.values().map(|vm| &vm.object) {
        let listed = listed_volumes(vm);
        let disks = Devices::of(vm).disks();
        let domain = inventory.compute_of(vm).and_then(|compute| domains.get(&compute.this));
        // A backup tool's VM may have the file for a while, and does not list it.
        found.extend(disks.iter().filter(|_| !listed.is_empty()).filter_map(|disk| {
            let tag = volume::tag_among(&listed, disk)?;
            Some((tag.into(), (domain?.clone(), disk.base_file().into())))
        }));
    }
    found
}

/// The datastores that may have marks, each with a failure domain that reaches it. One that offers
/// the datastore in a class is preferred.
fn datastores(
    vcenter: &VCenter,
    provider: &Provider,
    memberships: &Memberships,
    attached: &HashMap<String, (String, String)>,
) -> Vec<(String, Location)> {
    let inventory = vcenter.inventory();
    let mut found = BTreeMap::new();
    for site in HostCluster::used(&inventory, Some(provider)) {
        let datacenter = site.datacenter.name();
        let cluster = site.cluster.name();
        let classes = provider.spec.capabilities.storage_classes.iter();
        let targets = classes.filter_map(|class| {
            let mut zones = class.per_zone.iter();
            let own =
                zones.find(|it| it.zone.datacenter == datacenter && it.zone.cluster == cluster);
            own.map(|entry| &entry.target).or(class.target.as_ref())
        });
        let choices: Vec<_> = targets.flat_map(DatastoreChoice::from_target).collect();
        let offered = site.ever_chosen(&Vec::from_iter(&choices), memberships);
        for datastore in site.mounted() {
            let place = || (site.failure_domain(provider), Location::new(&site, datastore));
            let latest = Listing::latest(vcenter, &datastore.this, DIRECTORY);
            if offered.iter().any(|offered| offered.this == datastore.this) {
                found.insert(datastore.this.clone(), place());
            } else if latest.is_some_and(|latest| !latest.paths.is_empty())
                || attached.values().any(|(_, file)| datastore_in(file) == datastore.text("name"))
            {
                found.entry(datastore.this.clone()).or_insert_with(place);
            }
        }
    }
    found.into_values().collect()
}

/// Reads a volume's marks again, on `home` and wherever one was last seen.
async fn marks_of(
    vcenter: &VCenter,
    home: Option<&Location>,
    tag: &str,
) -> Result<Vec<(Listing, VolumeMark)>> {
    let mut places: BTreeMap<_, _> = {
        let listings = vcenter.listings.latest.lock();
        let seen = listings.iter().filter(|(key, it)| key.1 == DIRECTORY && it.mentions(tag));
        seen.map(|(key, listing)| (key.0.clone(), listing.location.clone())).collect()
    };
    places.extend(home.map(|home| (home.datastore.clone(), home.clone())));
    let mut found = Vec::new();
    for (datastore, location) in places {
        let access = vcenter.inventory().get(&datastore).map(check_accessible);
        let Some(access) = access else { continue };
        access?;
        let listing = Listing::read(vcenter, &location, DIRECTORY).await?;
        let own = listing.marks()?.into_iter().filter(|mark| mark.tag == tag);
        found.extend(own.map(|mark| (listing.clone(), mark)));
    }
    Ok(found)
}

/// For a change that was decided on the last [`list`]. Fails if another cluster has written the
/// volume's mark since, or on a datastore that was passed over.
pub async fn confirm(vcenter: &VCenter, home: &Location, tag: &str) -> Result<()> {
    let marks = marks_of(vcenter, Some(home), tag).await?;
    let reported = vcenter.listings.reported.lock();
    match marks.iter().all(|(_, mark)| reported.contains(&mark.to_string())) {
        true => Ok(()),
        false => Err(failure!(Busy, "the volume's mark has just changed, and is read again")),
    }
}

/// Where the volume's mark says that its disk is, if that exists.
pub async fn find_disk(vcenter: &VCenter, tag: &str) -> Result<Option<(Location, String)>> {
    for (listing, mark) in marks_of(vcenter, None, tag).await? {
        if let Some(path) = listing.disk(vcenter, &mark, Duration::ZERO).await? {
            return Ok(Some((listing.location, path)));
        }
    }
    Ok(None)
}

fn directory_of(location: &Location, mark: &VolumeMark) -> String {
    location.path(&format!("{DIRECTORY}/{mark}"))
}

/// Marks the disk at `path`. No step leaves the volume without a mark.
pub async fn write(
    vcenter: &VCenter,
    home: &Location,
    path: &str,
    mark: &VolumeMark,
) -> Result<()> {
    let soap = &vcenter.soap;
    let old = marks_of(vcenter, Some(home), &mark.tag).await?;
    vcenter.listings.reported.lock().insert(mark.to_string());
    for (Listing { location, .. }, old) in old.iter().filter(|(_, old)| old != mark) {
        let [old, new] = [old, mark].map(|mark| directory_of(location, mark));
        let renamed = soap.rename_path(&location.datacenter, &old, &new).await;
        if unless(ErrorKind::NameTaken, renamed)?.is_none() {
            soap.delete_path(&location.datacenter, &old).await?;
        }
    }
    let mut directory = directory_of(home, mark);
    if relative(path) != usual_path(&mark.tag) {
        directory += &format!("/{}{POINTER}", relative(path).trim_end_matches(".vmdk"));
        vcenter.listings.latest.lock().retain(|(_, directory), _| directory == DIRECTORY);
    }
    soap.make_directory(&home.datacenter, &directory).await?;
    Listing::read(vcenter, home, DIRECTORY).await?;
    for (Listing { location, .. }, _) in &old {
        if location.datastore != home.datastore {
            soap.delete_path(&location.datacenter, &directory_of(location, mark)).await?;
        }
    }
    Ok(())
}

/// For a disk that is about to be detached, after which no VM tells where it is.
pub async fn follow(vcenter: &VCenter, home: &Location, path: &str, tag: &str) -> Result<()> {
    let marks = marks_of(vcenter, Some(home), tag).await?;
    let is_settled = relative(path) == usual_path(tag)
        && marks.iter().all(|(listing, _)| listing.location.datastore == home.datastore);
    match marks.first().filter(|_| !is_settled) {
        Some((_, mark)) => write(vcenter, home, path, mark).await,
        None => Ok(()),
    }
}

pub async fn exists(vcenter: &VCenter, home: &Location, tag: &str) -> Result<bool> {
    Ok(!marks_of(vcenter, Some(home), tag).await?.is_empty())
}

pub async fn remove(vcenter: &VCenter, tag: &str) -> Result<()> {
    for (Listing { location, .. }, mark) in marks_of(vcenter, None, tag).await? {
        vcenter.soap.delete_path(&location.datacenter, &directory_of(&location, &mark)).await?;
    }
    Ok(())
}
