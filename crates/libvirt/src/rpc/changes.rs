//! The procedures that change or migrate a domain that exists.

use std::time::Duration;

use banlieue_provider::{BackendError, ErrorKind, unless};
use uuid::Uuid;

use super::calls::{NO_FLAGS, QUICK, SLOW, WITH_RESULTS};
use super::xdr::Encode;
use super::{Connection, Domain, Pool, Volume};
use crate::Result;

const LIVE: u32 = 1;
const CONFIG: u32 = 2;
/// The type of a parameter that is a `u64`.
pub const NUMBER: i32 = 4;
pub const MIGRATE: u32 = 305;
/// The connection's keepalive notices a dead host long before.
const MIGRATION: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct MigrationRequest {
    pub daemon_uri: String,
    pub data_uri: String,
    pub running_xml: String,
    pub stored_xml: String,
    pub mibps: Option<u32>,
    /// Whether QEMU encrypts the memory and the disks on their way.
    pub uses_tls: bool,
    /// Whether the target already has what lies below each disk's top file.
    pub copies_only_tops: bool,
    /// Set if both hosts are proven to have some of the files: the devices whose disks are copied all the same.
    pub copied_disks: Option<Vec<String>>,
}

#[derive(Clone, Copy)]
pub struct Job {
    pub total_bytes: u64,
    pub done_bytes: u64,
}

/// The next start and, if the domain runs, the present.
fn everywhere(domain: &Domain) -> u32 {
    if domain.is_active() { LIVE | CONFIG } else { CONFIG }
}

const BYTES: u32 = 1;

procedures! {
    fn set_vcpus(domain: &Domain, count: u32) -> ()
        = QUICK(199, (domain, count, everywhere(domain)));
    /// For a device that only the next start lacks.
    fn attach_for_next_start(domain: &Domain, device: &str) -> ()
        = QUICK(160, (domain, device, CONFIG));
    fn resize_disk(domain: &Domain, device: &str, bytes: u64) -> ()
        = SLOW(251, (domain, device, bytes, BYTES));
    /// It refuses to shrink.
    fn resize_volume(volume: &Volume, bytes: u64) -> () = SLOW(260, (volume, bytes, NO_FLAGS));
    fn set_autostart(domain: &Domain, is_on: bool) -> () = QUICK(29, (domain, i32::from(is_on)));
    /// `limits` has each one's name, its type and its value.
    fn set_disk_limits(domain: &Domain, device: &str, limits: &[(&str, i32, u64)]) -> ()
        = QUICK(252, (domain, device, limits, everywhere(domain)));
    fn abort_job(domain: &Domain) -> () = QUICK(164, domain);
    /// Starts a pool that has no stored definition.
    fn create_transient_pool(xml: &str) -> Pool = SLOW(76, (xml, NO_FLAGS));
    /// Its files stay.
    fn stop_pool(pool: &Pool) -> () = QUICK(80, pool);
}

impl Connection {
    /// Replaces or removes the element of one namespace in the metadata.
    pub async fn set_metadata(
        &self,
        domain: &Domain,
        prefix: &str,
        namespace: &str,
        xml: Option<&str>,
    ) -> Result<()> {
        const ELEMENT: i32 = 2;
        self.call(
            264,
            (domain, ELEMENT, xml, xml.map(|_| prefix), Some(namespace), everywhere(domain)),
        )
        .await
    }

    /// In the running domain, even if its guest has locked a CD's tray, or else for the next start.
    pub async fn update_device(&self, domain: &Domain, device: &str, is_live: bool) -> Result<()> {
        const FORCE: u32 = 4;
        self.call(174, (domain, device, if is_live { LIVE | FORCE } else { CONFIG })).await
    }

    pub async fn attach(&self, domain: &Domain, device: &str) -> Result<()> {
        self.attach_where_missing(domain, device, false).await
    }

    /// `is_stored` is for a device that only the running domain lacks.
    pub async fn attach_where_missing(
        &self,
        domain: &Domain,
        device: &str,
        is_stored: bool,
    ) -> Result<()> {
        match everywhere(domain) & if is_stored { LIVE } else { LIVE | CONFIG } {
            0 => Ok(()),
            flags => self.call(160, (domain, device, flags)).await,
        }
    }

    /// From the running domain, which its guest may take time to allow, or else from the next start.
    pub async fn detach(&self, domain: &Domain, device: &str, is_live: bool) -> Result<()> {
        self.call_within(SLOW, 161, (domain, device, if is_live { LIVE } else { CONFIG })).await
    }

    /// The size that the guest sees.
    pub async fn disk_capacity(&self, domain: &Domain, device: &str) -> Result<u64> {
        let (_allocation, capacity): (u64, u64) =
            self.call(194, (domain, device, NO_FLAGS)).await?;
        Ok(capacity)
    }

    pub async fn is_persistent(&self, domain: &Domain) -> Result<bool> {
        Ok(self.call::<i32>(151, domain).await? == 1)
    }

    pub async fn autostart(&self, domain: &Domain) -> Result<bool> {
        Ok(self.call::<i32>(15, domain).await? == 1)
    }

    /// The migration, or other long job, that the domain is in.
    pub async fn job(&self, domain: &Domain) -> Result<Option<Job>> {
        let (kind, _elapsed, _left, total_bytes, done_bytes): (i32, u64, u64, u64, u64) =
            self.call(163, domain).await?;
        Ok((kind != 0).then_some(Job { total_bytes, done_bytes }))
    }

    pub async fn checkpoint_names(&self, domain: &Domain) -> Result<Vec<String>> {
        let all: Vec<(String, Domain)> = self.call(413, (domain, WITH_RESULTS, NO_FLAGS)).await?;
        Ok(all.into_iter().map(|(name, _)| name).collect())
    }

    /// `None` if the host has no such network.
    pub async fn network_xml(&self, name: &str) -> Result<Option<String>> {
        let read = async {
            let (_, uuid): (String, Uuid) = self.call(46, name).await?;
            self.call(43, (name, uuid, NO_FLAGS)).await
        };
        unless(ErrorKind::MissingReference, read.await)
    }

    /// Has this host's libvirtd do the whole of it. The domain stays defined here.
    pub async fn migrate(&self, domain: &Domain, request: &MigrationRequest) -> Result<()> {
        const WHILE_RUNNING: u32 = 1;
        const PEER_TO_PEER: u32 = 2;
        const DEFINE_THERE: u32 = 8;
        const COPY_DISKS: u32 = 64;
        const COPY_TOPS: u32 = 128;
        // libvirt goes by the type of a file system, and does not know every shared one.
        const TRUST_SHARING: u32 = 512;
        const ABORT_ON_ERROR: u32 = 4096;
        const SLOW_A_BUSY_GUEST: u32 = 8192;
        const TLS: u32 = 1 << 16;
        const TEXT: i32 = 7;

        let MigrationRequest {
            daemon_uri,
            data_uri,
            running_xml,
            stored_xml,
            mibps,
            uses_tls,
            copies_only_tops,
            copied_disks,
        } = request;
        let texts = [
            ("migrate_uri", data_uri),
            ("destination_xml", running_xml),
            ("persistent_xml", stored_xml),
        ];
        let mut parameters =
            Vec::from(texts.map(|(name, value)| (name, TEXT, value.as_str()).to_xdr()));
        parameters.extend(mibps.map(|mibps| ("bandwidth", NUMBER, u64::from(mibps)).to_xdr()));
        let listed = copied_disks.iter().flatten();
        parameters.extend(listed.map(|device| ("migrate_disks", TEXT, device.as_str()).to_xdr()));
        let storage = match copied_disks {
            Some(devices) if devices.is_empty() => TRUST_SHARING,
            Some(_) => TRUST_SHARING | COPY_DISKS,
            None if *copies_only_tops => COPY_TOPS,
            None => COPY_DISKS,
        };
        let flags = WHILE_RUNNING
            | PEER_TO_PEER
            | DEFINE_THERE
            | storage
            | ABORT_ON_ERROR
            | SLOW_A_BUSY_GUEST
            | if *uses_tls { TLS } else { 0 };
        let head = (domain, Some(daemon_uri.as_str()), parameters.len() as u32).to_xdr();
        let no_cookie = "";
        self.exchange(
            MIGRATION,
            MIGRATE,
            [head, parameters.concat(), (no_cookie, flags).to_xdr()].concat(),
            None,
        )
        .await
        .map(drop)
    }
}

impl MigrationRequest {
    /// Whether it failed over QEMU's certificates. libvirt has no error code for that.
    pub fn lacks_certificates(&self, error: &BackendError) -> bool {
        let words = ["-cert.pem", "-key.pem", "TLS", "Certificate", "certificate"];
        self.uses_tls && words.iter().any(|word| error.message.contains(word))
    }
}
