//! Pools and volumes.

use std::collections::BTreeMap;

use banlieue_api::infrastructure::libvirt::{LibvirtMachineSpec, pool_of};
use banlieue_api::provider::Provider;
use banlieue_provider::{During, ErrorKind, bail, failure, unless_gone};
use roxmltree::Node;

use crate::Result;
use crate::domain::file_name;
use crate::listing::unless_stopped;
use crate::rpc::{Connection, Pool, Volume};
use crate::xml::{self, Query, element};

/// The kinds of pool whose volumes are files, as qcow2 overlays need.
const FILE_POOLS: [&str; 3] = ["dir", "fs", "netfs"];

/// Far more than a seed with the largest user data takes.
const LONGEST_GUEST_DATA: u64 = 4 << 20;

/// The names of the pools that the Provider's storage classes stand for.
pub fn pools_of(provider: &Provider) -> Vec<&str> {
    let classes = provider.spec.capabilities.storage_classes.iter();
    let mut names: Vec<_> =
        classes.filter_map(|class| pool_of(class.target.as_ref()?).ok()).collect();
    names.dedup();
    names
}

pub async fn delete_files(rpc: &Connection, files: &[Volume]) -> Result<()> {
    for volume in files {
        unless_gone(rpc.delete_volume(volume).await).during(format!("delete {}", volume.key))?;
    }
    Ok(())
}

/// A figure that is missing must not pass for zero, nor for no limit.
fn bytes(root: Node<'_, '_>, name: &str) -> Result<u64> {
    root.get(name).and_then(|bytes| bytes.parse().ok()).ok_or_else(|| {
        let owner = root.get("name").unwrap_or_default();
        failure!(Invalid, "libvirt does not give the {name} bytes of {owner}")
    })
}

pub type Pools<'a> = BTreeMap<&'a str, FilePool>;

/// The pools of a machine's disks and of its other files.
pub fn pools_in(spec: &LibvirtMachineSpec) -> Vec<&str> {
    spec.disks.iter().map(|disk| spec.pool_for(disk)).chain([&*spec.pool]).collect()
}

/// A pool of files.
pub struct FilePool {
    pub pool: Pool,
    directory: String,
    pub available: u64,
    pub capacity: u64,
}

impl FilePool {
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
        Self::read(rpc, pool)
            .await?
            .ok_or_else(|| missing("does not hold files; use a pool of type dir, fs or netfs"))
    }

    pub async fn read(rpc: &Connection, pool: Pool) -> Result<Option<Self>> {
        let text = rpc.pool_xml(&pool).await?;
        let document = xml::parse(&text)?;
        let root = document.root_element();
        let directory = root
            .get("target/path")
            .filter(|_| root.get("@type").is_some_and(|kind| FILE_POOLS.contains(&kind)));
        let Some(directory) = directory else { return Ok(None) };
        Ok(Some(Self {
            pool,
            directory: directory.trim_end_matches('/').into(),
            available: bytes(root, "available")?,
            capacity: bytes(root, "capacity")?,
        }))
    }

    /// The pool of this name, active or not, if it holds files.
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

    /// As [`FilePool::named`], once libvirt has looked at the directory again.
    pub async fn refreshed(rpc: &Connection, name: &str) -> Result<Self> {
        let pool = Self::named(rpc, name).await?;
        match pool.refresh(rpc).await {
            // Someone else is creating a volume. What libvirt last saw will do.
            Err(error) if error.kind == ErrorKind::Busy => Ok(pool),
            Err(error) => Err(error),
            Ok(()) => Ok(Self::read(rpc, pool.pool.clone()).await?.unwrap_or(pool)),
        }
    }

    /// [`FilePool::refreshed`] for each of these pools, once.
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
        NewVolume { pool: self, name: name.into(), capacity: 0, content: Content::Hole }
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

    pub fn holds(&self, path: &str) -> bool {
        self.path_of(file_name(path)) == path
    }

    pub fn path_of(&self, file: &str) -> String {
        format!("{}/{file}", self.directory)
    }
}

pub struct VolumeInfo {
    pub volume: Volume,
    pub path: String,
    /// As QEMU names it. libvirt tells it from the content, so a qcow2 called `.img` is known.
    pub format: String,
    pub capacity: u64,
    pub backing_path: Option<String>,
    pub is_iso: bool,
    /// The permission bits.
    pub mode: Option<u32>,
}

impl VolumeInfo {
    /// `None` if the file is gone.
    pub async fn read(rpc: &Connection, volume: Volume) -> Result<Option<Self>> {
        let Some(text) = unless_gone(rpc.volume_xml(&volume).await)? else { return Ok(None) };
        let document = xml::parse(&text)?;
        let root = document.root_element();
        Ok(Some(Self {
            path: root.get("target/path").unwrap_or(&volume.key).into(),
            format: root
                .get("target/format@type")
                .filter(|format| *format != "iso")
                .unwrap_or("raw")
                .into(),
            capacity: bytes(root, "capacity")?,
            is_iso: root.get("target/format@type") == Some("iso"),
            mode: root
                .get("target/permissions/mode")
                .and_then(|it| u32::from_str_radix(it, 8).ok()),
            backing_path: root.get("backingStore/path").map(Into::into),
            volume,
        }))
    }

    pub async fn at(rpc: &Connection, path: &str) -> Result<Option<Self>> {
        match unless_gone(rpc.volume_at(path).await)? {
            Some(volume) => Self::read(rpc, volume).await,
            None => Ok(None),
        }
    }

    /// As [`VolumeInfo::at`], but it also finds a file that is new to libvirt.
    pub async fn discovered_at(rpc: &Connection, path: &str) -> Result<Option<Self>> {
        if let Some(found) = Self::at(rpc, path).await? {
            return Ok(Some(found));
        }
        let Some(pool) = FilePool::holding(rpc, path).await? else { return Ok(None) };
        pool.refresh(rpc).await?;
        Self::at(rpc, path).await
    }

    /// The length of a seed or an Ignition file, which is held in memory whole.
    pub fn guest_data_length(&self) -> Result<usize> {
        if self.capacity > LONGEST_GUEST_DATA {
            bail!(Invalid, "{} is too large to be a guest's seed; eject and delete it", self.path);
        }
        Ok(self.capacity as usize)
    }

    /// The volume at the path `reference`. Hosts may keep an image in different directories, so
    /// failing that, it is the one with that file name in one of `pools`.
    pub async fn find(
        rpc: &Connection,
        reference: &str,
        pools: &[&FilePool],
    ) -> Result<Option<Self>> {
        if reference.starts_with('/')
            && let Some(found) = Self::discovered_at(rpc, reference).await?
        {
            return Ok(Some(found));
        }
        let file = file_name(reference);
        for pool in pools {
            if let Some(volume) = unless_gone(rpc.volume_named(&pool.pool, file).await)?
                && let Some(found) = Self::read(rpc, volume).await?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}

/// A volume to be created.
pub struct NewVolume<'a> {
    pub pool: &'a FilePool,
    pub name: String,
    pub capacity: u64,
    pub content: Content<'a>,
}

pub enum Content<'a> {
    Thin,
    Thick,
    Overlay(&'a VolumeInfo),
    Bytes(&'a [u8]),
    /// An empty file, to be uploaded to.
    Hole,
    /// An empty disk for a migration to fill. `encryption` is the domain's own element.
    Copy {
        is_raw: bool,
        is_thick: bool,
        encryption: Option<&'a str>,
    },
}

/// qemu-img times LUKS's key derivation, and fails with this if a fast processor does that within
/// one tick of the kernel's clock. It is a matter of chance, so another try helps.
const UNTIMED: &str = "Unable to get accurate CPU usage";
const LUKS_TRIES: u32 = 20;

impl NewVolume<'_> {
    pub fn path(&self) -> String {
        self.pool.path_of(&self.name)
    }

    /// The space that is taken at once.
    pub fn allocation(&self) -> u64 {
        match self.content {
            Content::Thick | Content::Bytes(_) | Content::Copy { is_thick: true, .. } => {
                self.capacity
            }
            Content::Thin | Content::Overlay(_) | Content::Hole | Content::Copy { .. } => 0,
        }
    }

    pub async fn create(&self, rpc: &Connection) -> Result<()> {
        let make = async {
            let preallocates = matches!(
                self.content,
                Content::Thick | Content::Copy { is_thick: true, is_raw: false, .. }
            );
            let mut tries = 1;
            let volume = loop {
                match rpc.create_volume(&self.pool.pool, &self.xml(), preallocates).await {
                    Err(error) if error.message.contains(UNTIMED) && tries < LUKS_TRIES => {
                        tries += 1
                    }
                    made => break made?,
                }
            };
            match self.content {
                Content::Bytes(bytes) => rpc.upload(&volume, bytes).await,
                _ => Ok(()),
            }
        };
        make.await.during(format!("create volume {} in pool {}", self.name, self.pool.pool.name))
    }

    fn xml(&self) -> String {
        let format = |name: &str| element("format").with("type", name);
        let target = match self.content {
            Content::Bytes(_) | Content::Hole | Content::Copy { is_raw: true, .. } => {
                element("target").child(format("raw"))
            }
            // libvirt's default is the old qcow2, which cannot discard or shrink its holes.
            _ => element("target").child(format("qcow2")).child(element("compat").text("1.1")),
        };
        let target = match self.content {
            Content::Copy { encryption: Some(encryption), .. } => target.markup(encryption),
            _ => target,
        };
        let backing = match self.content {
            Content::Overlay(base) => Some(
                element("backingStore")
                    .child(element("path").text(&base.path))
                    .child(format(&base.format)),
            ),
            _ => None,
        };
        element("volume")
            .child(element("name").text(&self.name))
            .child(element("capacity").text(self.capacity))
            .child(element("allocation").text(self.allocation()))
            // libvirt hands the file to QEMU's user while the domain runs. No one else may read it.
            .child(target.child(element("permissions").child(element("mode").text("0600"))))
            .children(backing)
            .to_string()
    }
}
