//! Copies a domain's EFI variables as a file. QEMU sends them with the memory, but the target saves
//! them only when the guest runs, which a stopped or suspended one must not.

use banlieue_provider::{BackendError, During, ErrorKind, bail, best_effort, failure, unless_gone};

use crate::Result;
use crate::domain::amend;
use crate::domain::file_name;
use crate::folder::Folder;
use crate::own_vm::OwnVm;
use crate::pool::StoragePool;
use crate::rpc::{Connection, Domain};
use crate::storage::VolumeInfo;
use crate::storage::{Content, NewVolume, delete_files};
use crate::xml::{self, Query};

/// Ends the name of the variables' file in a pool. It is a stored format.
pub const FILE: &str = "nvram.fd";

struct Nvram {
    path: String,
    is_raw: bool,
}

/// The source host, and the file there if its definition names one.
type Original<'a> = (&'a Connection, Option<&'a str>);

impl Nvram {
    /// `None` if the domain keeps no variables in a file.
    fn of(domain_xml: &str) -> Result<Option<Self>> {
        let document = xml::parse(domain_xml)?;
        let domain = document.root_element();
        let path = domain.get("os/nvram/source@file").or(domain.get("os/nvram"));
        Ok(path.filter(|path| path.starts_with('/')).map(|path| Self {
            path: path.into(),
            is_raw: domain.get("os/nvram@format").is_none_or(|format| format == "raw"),
        }))
    }

    /// Before libvirt 9.2, a stopped domain's XML does not name the file.
    fn of_domain(domain: &Domain, xml: &str) -> Result<Self> {
        let path = format!("/var/lib/libvirt/qemu/nvram/{}_VARS.fd", domain.name);
        Ok(Self::of(xml)?.unwrap_or(Self { path, is_raw: true }))
    }

    async fn read(&self, rpc: &Connection) -> Result<Vec<u8>> {
        let folder = Folder::around(rpc, &self.path).await?;
        let content = async {
            let volume = rpc.volume_named(&folder.pool, file_name(&self.path)).await?;
            let length = VolumeInfo::read(rpc, volume.clone()).await?.and_then(|info| info.length);
            let unknown = || failure!(Invalid, "libvirt gives no length");
            rpc.download(&volume, length.ok_or_else(unknown)?).await
        };
        let content = content.await;
        folder.close().await.and(content)
    }

    async fn write(&self, rpc: &Connection, content: &[u8]) -> Result<()> {
        let folder = Folder::around(rpc, &self.path).await?;
        let written = async {
            rpc.upload(&rpc.volume_named(&folder.pool, file_name(&self.path)).await?, content).await
        };
        let written = written.await;
        folder.close().await.and(written)
    }

    /// It may be repeated for as long as the source is defined.
    async fn copy(&self, (here, path): Original<'_>, there: &Connection) -> Result<()> {
        let original = Self { path: path.unwrap_or(&self.path).into(), is_raw: self.is_raw };
        let copied = async { self.write(there, &original.read(here).await?).await };
        copied.await.map_err(|error| self.failed(error))
    }

    fn failed(&self, error: BackendError) -> BackendError {
        // A file that is missing must not read as a domain or a host that is gone.
        let error = error.reclassified(ErrorKind::Gone, ErrorKind::Invalid);
        error.during(format_args!("copy the EFI variables in {}", self.path))
    }
}

/// Undefining the source deletes its file, so the target must not use the same one.
pub(super) async fn check_unshared(there: &Connection, xml: &str) -> Result<()> {
    let Some(Nvram { path, .. }) = Nvram::of(xml)? else { return Ok(()) };
    if VolumeInfo::at(there, &path).await?.is_none() {
        return Ok(());
    }
    bail!(
        Invalid,
        "the target host already has the nvram file {path}; if the hosts share it, give the domain one \
         on local storage with virsh edit, and otherwise delete the target's"
    )
}

/// For the time when the migration can still be abandoned. The domain must be active.
pub(super) async fn check_readable(here: &Connection, domain: &Domain) -> Result<()> {
    let Some(nvram) = Nvram::of(&here.live_domain_xml(domain).await?)? else { return Ok(()) };
    nvram.read(here).await.map(drop).map_err(|error| nvram.failed(error))
}

/// For a domain that has arrived paused. Before libvirt 9.2, only an active domain's XML names the
/// file, so this cannot wait until the domain is stopped.
pub(super) async fn copy_to_paused(
    here: Original<'_>,
    there: &Connection,
    arrived: &Domain,
) -> Result<()> {
    match Nvram::of(&there.live_domain_xml(arrived).await?)? {
        Some(nvram) if nvram.is_raw => nvram.copy(here, there).await,
        _ => Ok(()),
    }
}

/// QEMU has the tables of a qcow2 file in memory, so such a file may change only once it has stopped.
pub(super) async fn copy_to_stopped(
    here: Original<'_>,
    there: &Connection,
    stored_xml: &str,
) -> Result<()> {
    match Nvram::of(stored_xml)? {
        Some(nvram) if !nvram.is_raw => nvram.copy(here, there).await,
        _ => Ok(()),
    }
}

/// `None` if libvirt does not give them as a plain file, or the domain has never run.
pub async fn read_variables(rpc: &Connection, domain: &Domain) -> Result<Option<Vec<u8>>> {
    let nvram = Nvram::of_domain(domain, &rpc.live_domain_xml(domain).await?)?;
    if nvram.is_raw { best_effort(nvram.read(rpc).await) } else { Ok(None) }
}

/// For a new domain, whose file libvirt creates at the first start. The guest never runs meanwhile.
/// Firmware that keeps its variables in another layout keeps its own.
pub async fn write_variables(rpc: &Connection, domain: &Domain, variables: &[u8]) -> Result<()> {
    rpc.start_paused_briefly(domain).await.during("start the domain to write its EFI variables")?;
    let written = async {
        let Some(nvram) = Nvram::of(&rpc.live_domain_xml(domain).await?)? else { return Ok(()) };
        let write = async {
            if nvram.is_raw && nvram.read(rpc).await?.len() == variables.len() {
                return nvram.write(rpc, variables).await;
            }
            tracing::warn!(
                domain = domain.name,
                "the backup's EFI variables do not suit this host's firmware"
            );
            Ok(())
        };
        write.await.map_err(|error| nvram.failed(error))
    };
    let written = written.await;
    rpc.force_off(domain).await.and(written)
}

/// Gives a stopped domain a file for its variables in `pool`, with what its present one holds.
pub async fn move_to_pool(own: &OwnVm<'_>, pool: &StoragePool) -> Result<()> {
    let rpc = &own.session.rpc;
    let old = Nvram::of_domain(&own.domain, &own.stored_xml)?;
    // A domain that has never run has no file yet.
    let variables = unless_gone(old.read(rpc).await)?;
    let bytes = variables.as_deref().unwrap_or_default();
    let name = format!("{}{FILE}", own.scope.identity.file_prefix());
    let new =
        NewVolume { pool, name, capacity: bytes.len() as u64, content: Content::Bytes(bytes) };
    delete_files(rpc, &Vec::from_iter(new.find(rpc).await?)).await?;
    if variables.is_some() {
        new.create(rpc).await?;
    }
    rpc.define(&amend::with_nvram(&own.stored_xml, &new.path())?).await?;
    if rpc.domain_with(own.domain.uuid).await?.is_active() {
        rpc.define(&own.stored_xml).await?;
        bail!(Busy, "the VM has just been started");
    }
    let folder = Folder::around(rpc, &old.path).await?;
    let deleted = async {
        let file = unless_gone(rpc.volume_named(&folder.pool, file_name(&old.path)).await)?;
        delete_files(rpc, &Vec::from_iter(file)).await
    };
    let deleted = deleted.await;
    folder.close().await.and(deleted)
}
