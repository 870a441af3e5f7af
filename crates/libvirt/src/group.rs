//! What a group of hosts has in common, so that VMs can migrate among them. It is for `banlieue discover`.

use std::sync::Arc;

use banlieue_api::identity::random_tag;
use banlieue_api::provider::Provider;
use banlieue_provider::{Access, Backend, BackendError, During, ErrorKind, best_effort};

use crate::Result;
use crate::backend::Libvirt;
use crate::domain::{cpu, helper_xml};
use crate::host::Platform;
use crate::migration::{request_to, with_remedy};
use crate::rpc::Connection;
use crate::xml::{self, Query};

pub async fn fit(own: &Libvirt, provider: &mut Provider, peers: &[Access]) -> Result<Vec<String>> {
    let session = own.session().await?;
    let mut platforms = vec![Platform::probe(&session.rpc, provider).await?];
    let mut others = Vec::new();
    for access in peers {
        let mut peer = provider.clone();
        peer.spec.connection = access.connection.clone();
        let backend = Libvirt::open(access, Arc::new(|_| ()));
        let backend = backend.map_err(|it| BackendError::new(ErrorKind::Invalid, it.message))?;
        let there =
            backend.session().await.during(format!("reach {}", access.connection.endpoint))?;
        // The same list of peers then serves for every host of the group.
        if there.host_identity().await? != session.host_identity().await? {
            platforms.push(Platform::probe(&there.rpc, &peer).await?);
            others.push((peer, there));
        }
    }

    let mut problems = Vec::new();
    let settings = &mut provider.spec.libvirt;
    settings.machine_type = newest_common_type(&platforms);
    if settings.machine_type.is_none() {
        problems.push(
            "the hosts have no machine type in common; give them the same distribution's QEMU"
                .into(),
        );
    }
    match baseline(&session.rpc, &platforms).await {
        Ok((model, features)) => (settings.cpu_model, settings.cpu_features) = (model, features),
        Err(error) if error.is_outage() => return Err(error),
        Err(error) => problems.push(format!(
            "the hosts have no CPU model in common, so only stopped VMs can migrate: {error}"
        )),
    }

    let platform = Platform::probe(&session.rpc, provider).await?;
    for (peer, there) in &others {
        if let Err(error) =
            try_migration([&session.rpc, &there.rpc], [provider, peer], &platform).await
        {
            problems
                .push(format!("no VM can migrate to {}: {error}", peer.spec.connection.endpoint));
        }
    }
    Ok(problems)
}

fn newest_common_type(platforms: &[Platform]) -> Option<String> {
    let version = |name: &&String| {
        Vec::from_iter(
            name.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse::<u32>().ok()),
        )
    };
    let first = platforms.first()?;
    let family = format!("{}-", first.machine_family());
    let common = first.machine_types.iter().filter(|name| {
        name.contains(&family) && platforms.iter().all(|it| it.machine_types.contains(name))
    });
    common.max_by_key(version).cloned()
}

/// The model and its features. Hosts with the same CPU need none.
async fn baseline(
    rpc: &Connection,
    platforms: &[Platform],
) -> Result<(Option<String>, Vec<String>)> {
    let cpus = Vec::from_iter(platforms.iter().map(|it| it.own_cpu.clone()));
    let Some(first) = platforms.first().filter(|first| cpus.iter().any(|it| *it != first.own_cpu))
    else {
        return Ok((None, Vec::new()));
    };
    let text = rpc.cpu_baseline(first.domain_type(), &cpus).await?;
    let document = xml::parse(&text)?;
    let root = document.root_element();
    Ok((root.get("model").map(Into::into), cpu::features_of(root)))
}

/// Only a migration proves the login, the certificates and the ports, so an empty domain makes one.
async fn try_migration(
    hosts: [&Connection; 2],
    [source, target]: [&Provider; 2],
    platform: &Platform,
) -> Result<()> {
    let [here, _] = hosts;
    let xml = helper_xml(&format!("banlieue-probe-{}", random_tag()), platform, None);
    let probe = here.start_paused_from(&xml).await.during("start an empty domain")?;
    let migrated = async {
        let xml = here.migratable_xml(&probe).await?;
        let request = request_to(source, target, xml.clone(), xml)?;
        here.migrate(&probe, &request).await.map_err(|error| with_remedy(&request, error))
    }
    .await;
    for host in hosts {
        best_effort(host.force_off(&probe).await)?;
        best_effort(host.undefine(&probe).await)?;
    }
    migrated
}
