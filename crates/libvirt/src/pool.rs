//! Storage pools: of files, LVM, ZFS and Ceph.

use std::collections::BTreeMap;

use banlieue_api::infrastructure::libvirt::{LibvirtMachineSpec, pool_of};
use banlieue_api::provider::Provider;
use banlieue_provider::{During, ErrorKind, bail, failure};
use roxmltree::Node;

use crate::Result;
use crate::domain::{Medium, MediumKind, file_name};
use crate::listing::unless_stopped;
use crate::rpc::{Connection, Pool, Volume};
use crate::storage::{Content, NewVolume, delete_files};
use crate::xml::{self, Query, element};

/// Only files can be empty. This size is a whole number of blocks in every other pool.
const SMALLEST_VOLUME: u64 = 1 << 20;

/// The names of the pools that the Provider's storage classes stand for.
pub fn pools_of(provider: &Provider) -> Vec<&str> {
    let classes = provider.spec.capabilities.storage_classes.iter();
    let mut names: Vec<_> =
        classes.filter_map(|class| pool_of(class.target.as_ref()?).ok()).collect();
    names.dedup();
    names
}

/// A figure that is missing must not pass for zero, nor for no limit.
pub fn bytes(root: Node<'_, '_>, name: &str) -> Result<u64> {
    root.get(name).and_then(|bytes| bytes.parse().ok()).ok_or_else(|| {
        let owner = root.get("name").unwrap_or_default();
        failure!(Invalid, "libvirt does not give the {name} bytes of {owner}")
    })
}

pub type Pools<'a> = BTreeMap<&'a str, StoragePool>;

/// The pools of a machine's disks and of its other files.
pub fn pools_in(spec: &LibvirtMachineSpec) -> Vec<&str> {
    spec.disks.iter().map(|disk| spec.pool_for(disk)).chain([&*spec.pool]).collect()
}

/// The pool for a host's images and seeds, where a storage class holds no files.
pub fn file_pool_name(provider: &Provider) -> &str {
    provider.spec.libvirt.file_pool.as_deref().unwrap_or("default")
}

#[derive(Clone)]
pub struct StoragePool {
    pub pool: Pool,
    pub kind: PoolKind,
    /// How the paths of its volumes begin.
    pub directory: String,
    pub available: u64,
    pub capacity: u64,
    /// The user and the group of its directory, where they are not root's.
    pub owner: [Option<u32>; 2],
}

#[derive(Clone, Debug, PartialEq)]
pub enum PoolKind {
    Files {
        is_remote: bool,
    },
    Lvm,
    Zfs,
    /// With the monitors and the login, as a disk's `source` has them.
    Ceph(String),
}

fn ceph_access(pool: Node<'_, '_>) -> String {
    let hosts = pool.all("source/host").into_iter().map(|host| {
        element("host").with_any("name", host.get("@name")).with_any("port", host.get("@port"))
    });
    let login = pool.all("source/auth").into_iter().map(|auth| {
        let secret =
            element("secret").with("type", "ceph").with_any("uuid", auth.get("secret@uuid"));
        element("auth")
            .with_any("username", auth.get("@username"))
            .child(secret.with_any("usage", auth.get("secret@usage")))
    });
    hosts.chain(login).map(|it| it.to_string()).collect()
}

impl StoragePool {
    /// Fails with `MissingReference` if there is no such pool to use.
    pub async fn named(rpc: &Connection, name: &str) -> Result<Self> {
        let missing = |fault: &str| failure!(MissingReference, "storage pool {name} {fault}");
        let Some(pool) = rpc.pools(true).await?.into_iter().find(|pool| pool.name == name) else {
            let is_defined = rpc.pools(false).await?.iter().any(|pool| pool.name == name);
            return Err(missing(if is_defined {
                "is not active; run virsh pool-start"
            } else {
                "does not exist; define it on the host"
            }));
        };
        Self::read(rpc, pool).await?.ok_or_else(|| {
            missing("cannot hold new disks; use a pool of type dir, fs, netfs, logical, zfs or rbd")
        })
    }

    /// Where the seeds and images go that belong with disks in this pool.
    pub async fn for_files(&self, rpc: &Connection, provider: &Provider) -> Result<Self> {
        if self.holds_files() {
            return Ok(self.clone());
        }
        let name = file_pool_name(provider);
        let step =
            format!("find spec.libvirt.filePool, since the pool {} holds no files", self.pool.name);
        let pool = Self::refreshed(rpc, name).await.during(step)?;
        if !pool.holds_files() {
            bail!(
                MissingReference,
                "storage pool {name} holds no files; name one that does in spec.libvirt.filePool"
            );
        }
        Ok(pool)
    }

    pub async fn read(rpc: &Connection, pool: Pool) -> Result<Option<Self>> {
        let text = rpc.pool_xml(&pool).await?;
        let document = xml::parse(&text)?;
        let root = document.root_element();
        let (kind, directory) = match root.get("@type") {
            Some("dir" | "fs") => (PoolKind::Files { is_remote: false }, "target/path"),
            Some("netfs") => (PoolKind::Files { is_remote: true }, "target/path"),
            Some("logical") => (PoolKind::Lvm, "target/path"),
            Some("zfs") => (PoolKind::Zfs, "target/path"),
            Some("rbd") => (PoolKind::Ceph(ceph_access(root)), "source/name"),
            _ => return Ok(None),
        };
        let Some(directory) = root.get(directory) else { return Ok(None) };
        let id = |path| root.get(path)?.parse().ok().filter(|id| ![0, u32::MAX].contains(id));
        Ok(Some(Self {
            pool,
            kind,
            owner: ["target/permissions/owner", "target/permissions/group"].map(id),
            directory: directory.trim_end_matches('/').into(),
            available: bytes(root, "available")?,
            capacity: bytes(root, "capacity")?,
        }))
    }

    /// The pool of this name, active or not.
    pub async fn defined(rpc: &Connection, name: &str) -> Result<Option<Self>> {
        match unless_stopped(rpc.pool_named(name).await)? {
            Some(pool) => Self::read(rpc, pool).await,
            None => Ok(None),
        }
    }

    /// The active pool that has the directory of `path`.
    pub async fn holding(rpc: &Connection, path: &str) -> Result<Option<Self>> {
        for pool in rpc.pools(true).await? {
            let pool = unless_stopped(Self::read(rpc, pool).await)?.flatten();
            if pool.as_ref().is_some_and(|pool| pool.holds(path)) {
                return Ok(pool);
            }
        }
        Ok(None)
    }

    /// As [`StoragePool::named`], once libvirt has looked at the directory again.
    pub async fn refreshed(rpc: &Connection, name: &str) -> Result<Self> {
        let pool = Self::named(rpc, name).await?;
        match pool.refresh(rpc).await {
            // Someone else is creating a volume. What libvirt last saw will do.
            Err(error) if error.kind == ErrorKind::Busy => Ok(pool),
            Err(error) => Err(error),
            Ok(()) => Ok(Self::read(rpc, pool.pool.clone()).await?.unwrap_or(pool)),
        }
    }

    /// [`StoragePool::refreshed`] for each of these pools, once.
    pub async fn all_refreshed<'a>(rpc: &Connection, names: Vec<&'a str>) -> Result<Pools<'a>> {
        let mut pools = Pools::new();
        for name in names {
            if !pools.contains_key(name) {
                pools.insert(name, Self::refreshed(rpc, name).await?);
            }
        }
        Ok(pools)
    }

    /// Has libvirt look at the directory again. Fails with `Busy` while a volume is being created.
    pub async fn refresh(&self, rpc: &Connection) -> Result<()> {
        let Err(error) = rpc.refresh_pool(&self.pool).await else { return Ok(()) };
        // libvirt stops a pool whose refresh fails, and it was our refresh.
        if error.kind == ErrorKind::Invalid {
            let _ = rpc.start_pool(&self.pool).await;
        }
        Err(error.during(format_args!("refresh storage pool {}", self.pool.name)))
    }

    /// For a file whose name is all that it says.
    pub async fn create_empty(&self, rpc: &Connection, name: &str) -> Result<()> {
        let capacity = if self.holds_files() { 0 } else { SMALLEST_VOLUME };
        NewVolume { pool: self, name: name.into(), capacity, content: Content::Hole }
            .create(rpc)
            .await
    }

    /// Makes the empty file `name` here the only one of `old`. There is never a moment with none.
    pub async fn replace_mark(&self, rpc: &Connection, name: &str, old: &[Volume]) -> Result<()> {
        let (same, others): (Vec<_>, Vec<_>) =
            old.iter().cloned().partition(|volume| volume.key == self.path_of(name));
        if same.is_empty() {
            self.create_empty(rpc, name).await?;
        }
        delete_files(rpc, &others).await
    }

    pub fn holds_files(&self) -> bool {
        matches!(self.kind, PoolKind::Files { .. })
    }

    /// The format of its new disks, which also ends their names.
    pub fn disk_format(&self) -> &'static str {
        if self.holds_files() { "qcow2" } else { "raw" }
    }

    /// How a domain reaches the volume at `path`.
    pub fn medium(&self, path: &str, format: &str) -> Medium {
        let kind = match &self.kind {
            PoolKind::Files { .. } => MediumKind::File,
            PoolKind::Lvm | PoolKind::Zfs => MediumKind::Block,
            PoolKind::Ceph(access) => MediumKind::Ceph(access.clone()),
        };
        Medium { path: path.into(), format: format.into(), kind }
    }

    pub fn holds(&self, path: &str) -> bool {
        self.path_of(file_name(path)) == path
    }

    pub fn path_of(&self, file: &str) -> String {
        format!("{}/{file}", self.directory)
    }
}
