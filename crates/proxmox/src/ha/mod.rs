//! Registers a VM with Proxmox's HA manager.
//!
//! A VM has a node rule of its own, and a rule for each VM that it must stay apart from. So each
//! rule has one writer, and no list is ever read, changed and written back.

mod settings;

use std::collections::BTreeSet;

use banlieue_api::common::OnGuestShutdown;
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::vm::AffinityMode;
use banlieue_provider::{Hardware, Setting};

use self::settings::{HaSettings, joined, members};
use crate::api::HaList::{Groups, Resources, Rules};
use crate::api::params;
use crate::cluster::Cluster;
use crate::config::{Config, Drive};
use crate::discover::failure_domain_name;
use crate::mark::MachineMark;
use crate::own_vm::OwnVm;
use crate::standby::{self, LocalCd};
use crate::storage::{Storage, Storages};
use crate::{MachineScope, Result};

/// The comment that marks our resources. It is a stored format.
const MARK: &str = "Managed by banlieue";

/// The HA manager's configuration, as far as it concerns one VM.
struct HaConfig {
    has_rules: bool,
    has_balancer: bool,
    resources: Vec<Config>,
    /// The rules, or the groups.
    rules: Vec<Config>,
    /// The other nodes that have a copy of the VM's disks on ZFS.
    replicas: Vec<String>,
    name: String,
    sid: String,
}

impl HaConfig {
    async fn read(cluster: &Cluster, scope: &MachineScope<'_>, vmid: Option<u32>) -> Result<Self> {
        let known = *cluster.release.lock();
        let has_rules = match known {
            Some((major, _)) => major >= 9,
            None => !cluster.api.version().await?.starts_with("8."),
        };
        let has_zfs =
            Storages::on(cluster, &scope.machine.spec.node).all.iter().any(Storage::is_zfs);
        let replicas = match vmid.filter(|_| has_zfs) {
            Some(vmid) => cluster.api.replicas_of(vmid).await?,
            None => Vec::new(),
        };
        Ok(Self {
            replicas,
            has_rules,
            has_balancer: known >= Some((9, 2)),
            resources: cluster.api.ha_list(Resources).await?,
            rules: cluster.api.ha_list(if has_rules { Rules } else { Groups }).await?,
            name: scope.identity.rule_name(),
            sid: vmid.map(|vmid| format!("vm:{vmid}")).unwrap_or_default(),
        })
    }

    fn resource(&self, sid: &str) -> Option<&Config> {
        self.resources.iter().find(|resource| resource.text("sid") == sid)
    }

    fn node_rule(&self) -> Option<&Config> {
        self.rules
            .iter()
            .find(|rule| rule.text(if self.has_rules { "rule" } else { "group" }) == self.name)
    }

    fn is_in_group(&self) -> bool {
        self.resource(&self.sid).is_some_and(|resource| resource.text("group") == self.name)
    }

    /// Why HA would not act, though all is entered.
    fn inactive_problem(&self) -> Option<Problem> {
        let state = self.resource(&self.sid)?.text("state");
        let message =
            format!("the HA resource is {state}; run ha-manager set {} --state started", self.sid);
        (state == "ignored").then(|| Problem::new(Reason::HighAvailabilityOff, message))
    }

    /// A resource that someone else created serves where one is wanted, and is never removed.
    fn current(&self, wanted: &HaSettings) -> HaSettings {
        let is_managed = self
            .resource(&self.sid)
            .is_some_and(|resource| wanted.is_managed || resource.text("comment") == MARK);
        let binds = |rule: &Config| match self.has_rules {
            true => rule.is_on("strict") && !rule.is_on("disable"),
            false => rule.is_on("restricted") && self.is_in_group(),
        };
        let listed = |rule: &Config, key, binds: bool| {
            members(rule.text(key)).into_iter().chain((!binds).then(|| "(off)".into())).collect()
        };
        let prefix = format!("{}-", self.name);
        let pairs = self.rules.iter().filter(|rule| rule.text("rule").starts_with(&prefix));
        let converted = format!("ha-group-{}", self.name);
        let has_converted =
            self.rules.iter().any(|it| (it.text("rule"), it.text("comment")) == (&converted, MARK));
        HaSettings {
            is_managed,
            is_pinned: self.resource(&self.sid).is_some_and(|resource| {
                let is_off = resource.text("auto-rebalance") == "0";
                is_off && (wanted.is_pinned || resource.text("comment") == MARK)
            }),
            cd_copies: BTreeSet::new(),
            converted_group: has_converted.then_some(converted),
            nodes: self
                .node_rule()
                .map(|rule| listed(rule, "nodes", binds(rule)))
                .unwrap_or_default(),
            apart: pairs
                .map(|rule| {
                    (rule.text("rule").into(), listed(rule, "resources", !rule.is_on("disable")))
                })
                .collect(),
        }
    }

    /// With why it is less than was asked for.
    fn wanted(
        &self,
        own: OwnVm<'_>,
        config: &Config,
        cd: Option<&LocalCd>,
    ) -> (HaSettings, Option<Problem>) {
        let OwnVm { cluster, scope, place } = own;
        let Some(failover) = scope.failover() else { return Default::default() };
        let mut drives = config.drives();
        drives.retain(|drive| cd.is_none_or(|cd| cd.volume != drive.volume()));
        let rows = cluster.inventory.lock().storages.clone();
        // A storage that is away for a moment has not become a local one.
        let is_local = |name: &str| {
            rows.iter().any(|row| row.storage == name)
                && !rows.iter().any(|row| row.storage == name && row.shared)
        };
        let local =
            drives.iter().filter(|it| it.bus() != "unused" && it.storage().is_some_and(is_local));
        let is_replicated = |drive: &Drive| {
            !self.replicas.is_empty()
                && drive.properties.get("replicate") != Some("0")
                && rows.iter().any(|row| {
                    Some(&*row.storage) == drive.storage() && row.plugintype == "zfspool"
                })
        };
        if let Some(drive) = local.clone().find(|drive| !is_replicated(drive)) {
            let message = format!(
                "{} ({}) is on a storage that other nodes do not have, so none could start the VM; keep its CDs on shared storage, and its disks there or on replicated ZFS",
                drive.slot,
                drive.volume()
            );
            return (HaSettings::default(), Some(Problem::new(Reason::LocalStorage, message)));
        }
        let all = Vec::from_iter(cluster.inventory.lock().nodes.iter().map(|row| row.node.clone()));
        let needs_replica = local.count() > 0;
        let is_allowed = |node: &&String| {
            (failover.failure_domains.is_empty()
                || failover.failure_domains.contains(&failure_domain_name(scope.provider, node)))
                && (!needs_replica || self.replicas.contains(node))
                && cd.is_none_or(|cd| cd.can_be_on(own, node))
        };
        let mut nodes = BTreeSet::new();
        if needs_replica || cd.is_some() || !failover.failure_domains.is_empty() {
            // HA would migrate a VM off a node that the rule lacks.
            nodes.extend(all.iter().filter(is_allowed).chain([&place.node]).cloned());
        }
        let alone = match cd {
            _ if all.len() == 1 => Some(Problem::new(
                Reason::HighAvailabilityOff,
                "there is no other node to start the VM on; add nodes to the cluster",
            )),
            Some(cd) if all.iter().all(|node| *node == place.node || !cd.can_be_on(own, node)) => {
                Some(Problem::new(
                    Reason::LocalStorage,
                    format!(
                        "no other node can be given {}; enable its storage there, with ISO images",
                        cd.volume
                    ),
                ))
            }
            _ => None,
        };
        let cd_copies = if cd.is_some() { nodes.clone() } else { BTreeSet::new() };

        let inventory = cluster.inventory.lock();
        let required = scope.neighbours.iter().filter(|(_, mode)| *mode == AffinityMode::Required);
        let pairs = required.clone().filter(|_| self.has_rules).filter_map(|(other, _)| {
            let there = inventory
                .guests
                .values()
                .find(|guest| guest.summary.owner.as_ref() == Some(other))?
                .place();
            let name = scope.identity.rule_name_against(other);
            let sid = format!("vm:{}", there.vmid);
            // Separating two VMs is up to their migration policies.
            let is_kept =
                there.node != place.node || self.rules.iter().any(|rule| rule.text("rule") == name);
            (is_kept && self.resource(&sid).is_some())
                .then(|| (name, BTreeSet::from([self.sid.clone(), sid])))
        });
        let unkept: Vec<_> =
            required.filter(|_| !self.has_rules).map(|(other, _)| &*other.name).collect();
        let message = format!(
            "the VM is restarted, but perhaps beside {}, as the groups of Proxmox VE 8 cannot keep VMs apart; upgrade to 9",
            unkept.join(", ")
        );
        (
            HaSettings {
                is_managed: true,
                is_pinned: failover.pinned && self.has_balancer,
                nodes,
                cd_copies,
                apart: pairs.collect(),
                converted_group: None,
            },
            alone.or((!unkept.is_empty())
                .then(|| Problem::new(Reason::AntiAffinityNotEnforced, message))),
        )
    }

    async fn converge(
        &self,
        cluster: &Cluster,
        wanted: &HaSettings,
        is_stopped: bool,
    ) -> Result<()> {
        let api = &cluster.api;
        let current = self.current(wanted);
        let sid = &*self.sid;
        if let Some(rule) = &current.converted_group {
            api.ha_remove(Rules, rule).await?;
        }
        for (rule, _) in
            current.apart.iter().filter(|(rule, members)| wanted.apart.get(*rule) != Some(members))
        {
            api.ha_remove(Rules, rule).await?;
        }
        if wanted.is_managed && !current.is_managed {
            // By default, a new resource is started.
            let mut resource = params([
                ("sid", sid),
                ("state", if is_stopped { "stopped" } else { "started" }),
                ("comment", MARK),
            ]);
            resource.extend(self.has_rules.then(|| ("failback".into(), "0".into())));
            resource.extend(wanted.is_pinned.then(|| ("auto-rebalance".into(), "0".into())));
            api.ha_add(Resources, resource).await?;
        } else if wanted.is_managed && wanted.is_pinned != current.is_pinned {
            let switch = if wanted.is_pinned { "0" } else { "1" };
            api.ha_set(Resources, sid, params([("auto-rebalance", switch)])).await?;
        }
        // A resource in the state `error` takes no edit, so it cannot leave its group first.
        if current.is_managed && !wanted.is_managed && self.is_in_group() {
            api.ha_remove(Resources, sid).await?;
            return api.ha_remove(Groups, &self.name).await;
        }
        if current.nodes != wanted.nodes {
            self.restrict(cluster, &joined(&wanted.nodes)).await?;
        }
        for (rule, members) in
            wanted.apart.iter().filter(|(rule, members)| current.apart.get(*rule) != Some(members))
        {
            let settings = [
                ("rule", &**rule),
                ("type", "resource-affinity"),
                ("affinity", "negative"),
                ("resources", &joined(members)),
                ("comment", MARK),
            ];
            api.ha_add(Rules, params(settings)).await?;
        }
        if current.is_managed && !wanted.is_managed {
            api.ha_remove(Resources, sid).await
        } else {
            Ok(())
        }
    }

    async fn restrict(&self, cluster: &Cluster, nodes: &str) -> Result<()> {
        let api = &cluster.api;
        let name = &*self.name;
        let sid = &*self.sid;
        let (list, key, settings) = match self.has_rules {
            true => (
                Rules,
                "rule",
                params([
                    ("type", "node-affinity"),
                    ("nodes", nodes),
                    ("resources", sid),
                    ("strict", "1"),
                ]),
            ),
            false => (
                Groups,
                "group",
                params([("nodes", nodes), ("restricted", "1"), ("nofailback", "1")]),
            ),
        };
        if nodes.is_empty() {
            if self.is_in_group() {
                api.ha_set(Resources, sid, params([("delete", "group")])).await?;
            }
            return api.ha_remove(list, name).await;
        }
        match self.node_rule() {
            Some(rule) if rule.is_on("disable") => {
                api.ha_set(list, name, [settings, params([("delete", "disable")])].concat()).await?
            }
            Some(_) => api.ha_set(list, name, settings).await?,
            None => {
                api.ha_add(list, [settings, params([(key, name), ("comment", MARK)])].concat())
                    .await?
            }
        }
        if self.has_rules || self.is_in_group() {
            Ok(())
        } else {
            api.ha_set(Resources, sid, params([("group", name)])).await
        }
    }
}

pub async fn compare(
    own: OwnVm<'_>,
    config: &Config,
    mark: &MachineMark,
    hardware: &mut Hardware,
) -> Result<()> {
    let OwnVm { cluster, scope, place } = own;
    if !scope.manages_failover() {
        return Ok(());
    }
    let failover = scope.failover();
    let manager = HaConfig::read(cluster, scope, Some(place.vmid)).await?;
    let cd = LocalCd::of(own, config, mark);
    let (wanted, shortfall) = manager.wanted(own, config, cd.as_ref());
    // A copy that is not wanted can be deleted only while its node is online.
    let mut cd_copies = cd.map(|cd| cd.nodes).unwrap_or_default();
    cd_copies.retain(|node| wanted.cd_copies.contains(node) || cluster.check_online(node).is_ok());
    let current = HaSettings { cd_copies, ..manager.current(&wanted) };
    let shortfall = manager.inactive_problem().or(shortfall);
    hardware.settings.push(Setting::high_availability(current, wanted));
    let mut remarks = vec![scope.unranked_remark()];
    if scope.blueprint.settings.on_guest_shutdown == OnGuestShutdown::Stay {
        remarks.push(
            "onGuestShutdown has no effect, because HA restarts a guest that shuts down".into(),
        );
    }
    remarks.retain(|remark| !remark.is_empty());
    hardware.high_availability =
        failover.map(|_| shortfall.map_or_else(|| Ok(remarks.join(", and ")), Err));
    Ok(())
}

/// `destination` is the node that a migration is about to go to.
pub async fn apply(own: OwnVm<'_>, destination: Option<&String>) -> Result<()> {
    let OwnVm { cluster, scope, place } = own;
    let (config, mark) = own.read().await?;
    let manager = HaConfig::read(cluster, scope, Some(place.vmid)).await?;
    let mut cd = LocalCd::of(own, &config, &mark);
    cd.iter_mut().for_each(|cd| cd.destination = destination.cloned());
    let mut wanted = manager.wanted(own, &config, cd.as_ref()).0;
    // A node has the CD for at least as long as the rule allows it.
    let copied = standby::spread(own, &wanted.cd_copies).await;
    if let (Some(cd), Err(_)) = (&cd, &copied) {
        let holders = own.read().await?.1.standby_nodes(&cd.volume);
        wanted.nodes.retain(|node| {
            holders.contains(node) || *node == place.node || Some(node) == destination
        });
    }
    manager.converge(cluster, &wanted, own.status().await?.is_stopped()).await?;
    standby::withdraw(own, &wanted.cd_copies).await?;
    // A migration brings the CD along by itself.
    if destination.is_some() { Ok(()) } else { copied }
}

/// Also the rules that other VMs keep with this one, which Proxmox would leave with one member.
pub async fn remove(cluster: &Cluster, scope: &MachineScope<'_>, vmid: Option<u32>) -> Result<()> {
    let manager = HaConfig::read(cluster, scope, vmid).await?;
    let names = manager.rules.iter().map(|rule| rule.text("rule"));
    for name in names.filter(|name| scope.identity.is_avoided_by(name)) {
        cluster.api.ha_remove(Rules, name).await?;
    }
    manager.converge(cluster, &HaSettings::default(), true).await
}
