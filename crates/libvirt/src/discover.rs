//! The host as a failure domain.

use banlieue_api::common::{Firmware, Labels};
use banlieue_api::identity::shorten;
use banlieue_api::identity::tag;
use banlieue_api::infrastructure::libvirt::{NetworkSource, pool_of};
use banlieue_api::names::{feature, label};
use banlieue_api::provider::{Attributes, FailureDomain, MigrationTransport, Provider};
use banlieue_api::provider::{SHARER_LIMIT, SharedStorage};
use banlieue_provider::{
    BackendError, Discovery, ErrorKind, Findings, Resident, StorageFacts, target_of,
};

use crate::Result;
use crate::backend::Libvirt;
use crate::host::Platform;
use crate::migration::tls;
use crate::network::{Network, port};
use crate::pool::StoragePool;
use crate::session::Session;

/// A host is one failure domain, which has its Provider's name.
pub fn failure_domain_name(provider: &Provider) -> String {
    provider.metadata.name.clone().unwrap_or_default()
}

pub async fn host(session: &Session, provider: &Provider, uses_tls: bool) -> Result<Discovery> {
    let rpc = &session.rpc;
    let declared = &provider.spec.capabilities;
    let platform = Platform::probe(rpc, provider).await?;
    let mut attributes = Attributes {
        architectures: vec![platform.architecture],
        firmware: platform.firmware.clone(),
        capacity: Some(platform.capacity.clone()),
        host_id: Some(tag(session.host_identity().await?)),
        ..Attributes::default()
    };
    let mut findings = Findings::default();
    let mut shared_storage = Vec::new();
    for class in &declared.storage_classes {
        let found = async {
            let pool = StoragePool::refreshed(rpc, pool_of(target_of(class)?)?).await?;
            pool.for_files(rpc, provider).await?;
            let files =
                if pool.holds_files() { rpc.volumes(&pool.pool).await? } else { Vec::new() };
            let sharers = session.sharers(provider, &files).await?;
            let StoragePool {
                pool, directory, capacity: total_bytes, available: free_bytes, ..
            } = pool;
            let shared = !sharers.is_empty();
            shared_storage.extend(shared.then(|| SharedStorage {
                storage_class: class.name.clone(),
                path: directory,
                providers: sharers.into_iter().take(SHARER_LIMIT).collect(),
            }));
            Ok(vec![StorageFacts {
                name: pool.name,
                total_bytes,
                free_bytes,
                shared,
                ..Default::default()
            }])
        };
        findings.storage_class(&mut attributes, &class.name, found.await)?;
    }
    attributes.shared_storage = shared_storage;
    for class in declared.network_classes.iter().map(|class| &class.mapping) {
        let check = async {
            port(rpc, &NetworkSource::from_target(target_of(class)?)?, &[]).await.map(drop)
        };
        findings.network_class(&mut attributes, &class.name, check.await)?;
    }
    for name in &declared.features {
        let works = findings.note(format!("feature {name}"), check_feature(&platform, name))?;
        attributes.features.extend(works.map(|()| name.clone()));
    }
    findings.note("machineType".into(), platform.check_machine_type(&platform.machine_type))?;

    let name = failure_domain_name(provider);
    let mut labels = provider.metadata.labels.clone().unwrap_or_default();
    labels.insert(label::NAME.into(), name.clone());
    labels.entry(label::HOST.into()).or_insert(shorten(&rpc.host_name().await?, 253));
    attributes.raw = Labels::from([
        ("endpoint".into(), provider.spec.connection.endpoint.clone()),
        ("domainType".into(), platform.domain_type().into()),
    ]);

    let residents = session.survey().await?.into_iter().map(|(domain, mark)| {
        let (cpus, memory_mib) = session.inventory.last_size(domain.uuid);
        let owner =
            mark.filter(|mark| mark.is_on(&domain.uuid.to_string())).map(|mark| mark.identity);
        Resident { failure_domain: name.clone(), owner, cpus: cpus.into(), memory_mib }
    });
    Ok(Discovery {
        residents: residents.collect(),
        failure_domains: vec![FailureDomain { name, labels, attributes, unavailable: None }],
        shortfalls: findings.shortfalls().collect(),
        warnings: warnings(provider, &platform, uses_tls),
    })
}

fn check_feature(platform: &Platform, name: &str) -> Result<()> {
    let lack = match name {
        feature::SECURE_BOOT if !platform.firmware.contains(&Firmware::EfiSecure) => {
            "the host has no Secure Boot firmware; install OVMF"
        }
        feature::TPM if !platform.has_tpm => "the host has no TPM emulator; install swtpm",
        feature::NESTED_VIRTUALIZATION if !platform.can_nest => {
            "the host does not nest; it needs KVM with the module option nested=1, and a cpuModel that has vmx or svm"
        }
        _ => return Ok(()),
    };
    Err(BackendError::new(ErrorKind::Invalid, lack))
}

fn warnings(provider: &Provider, platform: &Platform, uses_tls: bool) -> Vec<String> {
    let spec = &provider.spec;
    let unused = (spec.connection.ca_bundle.is_some() && !uses_tls)
        .then(|| "caBundle has no effect on this endpoint".into())
        .into_iter();
    let is_slow = !platform.accelerated && spec.libvirt.domain_type.is_none();
    let is_unread = spec.connection.credentials_ref.is_some()
        && !<Libvirt as banlieue_provider::Backend>::needs_credentials(&spec.connection.endpoint);
    let is_plain = spec.libvirt.migration_transport == Some(MigrationTransport::Plain);
    let exposed = "migrationTransport is Plain, so anyone on the path can read the memory and disks of a migrating VM";
    unused
        .chain(is_plain.then(|| exposed.into()))
        .chain(is_unread.then(|| "credentialsRef has no effect on this endpoint".into()))
        .chain(is_slow.then(|| "the host has no KVM, so guests are emulated and slow".into()))
        .collect()
}

impl Libvirt {
    /// What `banlieue discover` says about migrating VMs from and to this host.
    pub(crate) async fn migration_warnings(&self) -> Result<Vec<String>> {
        let rpc = &self.session().await?.rpc;
        let host_only = Network::all(rpc).await?.into_iter().filter(|network| network.is_host_only);
        let mut warnings = Vec::from_iter(host_only.map(|Network { name, .. }| {
            format!(
                "the network {name} exists only on this host, so a running VM on it migrates only \
                 when it restarts, and may get a new address; to migrate live, use a bridge"
            )
        }));
        if !self.sessions.transport.uses_plain_tcp() {
            warnings.extend(tls::warning(rpc).await?);
        }
        Ok(warnings)
    }
}
