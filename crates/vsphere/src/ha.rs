//! A VM's restart priority in vSphere HA, and the DRS rules that keep it apart from others.
//!
//! Each pair of VMs has a rule of its own, so no rule has two writers.

use std::collections::{BTreeMap, HashSet};
use std::fmt::{self, Display};

use banlieue_api::availability::RestartPriority;
use banlieue_api::condition::{Problem, Reason};
use banlieue_provider::{Hardware, Setting};

use crate::own_vm::OwnVm;
use crate::site::CLUSTER;
use crate::soap::{Object, Ref, Xml, el};
use crate::watch::VCenter;
use crate::{MachineScope, Result};

pub const CONFIGURATION: &str = "configurationEx";
/// The priority of a VM that has none of its own.
const INHERITED: &str = "clusterRestartPriority";

#[derive(Default, PartialEq)]
struct HaSettings {
    priority: Option<String>,
    /// By the rule's name: the other VM, if the rule is in force and has just the two.
    apart: BTreeMap<String, Option<Ref>>,
}

impl Display for HaSettings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.apart.values().map(|other| {
            format!("apart from {}", other.as_ref().map_or("nothing", |other| &other.id))
        });
        let priority = self.priority.iter().map(|priority| format!("{priority} priority"));
        formatter.write_str(&Vec::from_iter(priority.chain(pairs)).join("; "))
    }
}

/// The configuration of the cluster that a VM is in.
struct Cluster<'a> {
    this: Ref,
    configuration: Xml,
    vm: &'a Ref,
    /// How the names of the VM's rules begin.
    prefix: String,
}

impl<'a> Cluster<'a> {
    async fn of(own: OwnVm<'_>, vm: &'a Object) -> Result<Option<Self>> {
        let OwnVm { vcenter, scope, .. } = own;
        let compute = vcenter.inventory().compute_of(vm).map(|compute| compute.this.clone());
        let Some(this) = compute.filter(|compute| compute.kind == CLUSTER) else { return Ok(None) };
        let configuration = vcenter
            .soap
            .read(&this, &[CONFIGURATION])
            .await?
            .properties
            .remove(CONFIGURATION)
            .unwrap_or_default();
        Ok(Some(Self { this, configuration, vm: &vm.this, prefix: scope.identity.rule_name() }))
    }

    fn own_settings(&self) -> Option<&Xml> {
        self.configuration.all("dasVmConfig").find(|entry| entry.text_at("key") == self.vm.id)
    }

    fn current(&self) -> HaSettings {
        let rules = self
            .configuration
            .all("rule")
            .filter(|rule| rule.text_at("name").starts_with(&self.prefix));
        let apart = rules.map(|rule| {
            let members: Vec<_> = rule.all("vm").map(Xml::reference).collect();
            let holds = rule.text_at("enabled") == "true"
                && members.len() == 2
                && members.contains(self.vm);
            (
                rule.text_at("name").into(),
                members.into_iter().find(|member| holds && member != self.vm),
            )
        });
        HaSettings {
            priority: self
                .own_settings()
                .map(|entry| entry.text_at("dasSettings.restartPriority"))
                .filter(|priority| !["", INHERITED].contains(priority))
                .map(String::from),
            apart: apart.collect(),
        }
    }

    fn wanted(&self, vcenter: &VCenter, scope: &MachineScope<'_>) -> HaSettings {
        let Some(failover) = scope.failover() else { return HaSettings::default() };
        let inventory = vcenter.inventory();
        let apart = scope.neighbours.iter().filter_map(|(other, _)| {
            let vm = &inventory.vms.values().find(|vm| vm.owner.as_ref() == Some(other))?.object;
            let name = scope.identity.rule_name_against(other);
            (inventory.compute_of(vm)?.this == self.this).then(|| (name, Some(vm.this.clone())))
        });
        let priority =
            format!("{:?}", failover.restart_priority.unwrap_or(RestartPriority::Medium));
        HaSettings { priority: Some(priority.to_lowercase()), apart: apart.collect() }
    }

    async fn remove_rules(
        &self,
        vcenter: &VCenter,
        is_obsolete: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let obsolete =
            self.configuration.all("rule").filter(|rule| is_obsolete(rule.text_at("name")));
        let removal = |rule: &Xml| {
            el("rulesSpec")
                .with("operation", "remove")
                .child(el("removeKey").typed("xsd:int").valued(rule.text_at("key")))
        };
        self.change(vcenter, obsolete.map(removal).collect()).await
    }

    async fn change(&self, vcenter: &VCenter, changes: Vec<Xml>) -> Result<()> {
        if changes.is_empty() {
            Ok(())
        } else {
            vcenter.soap.reconfigure_cluster(&self.this, el("spec").and(changes)).await
        }
    }
}

/// The ids of the VMs whose rules or priorities differ between two configurations of a cluster. `None`
/// if a setting differs that all its VMs depend on.
pub fn affected_vms(old: &Xml, new: &Xml) -> Option<HashSet<String>> {
    if ["dasConfig", "drsConfig"].iter().any(|name| old.at(name) != new.at(name)) {
        return None;
    }
    let only_in = |one: &Xml, other: &Xml| {
        let same: HashSet<_> = other.children.iter().map(Xml::to_string).collect();
        let differs = |entry: &&Xml| !same.contains(&entry.to_string());
        let members = one.all("rule").filter(differs).flat_map(|rule| rule.all("vm"));
        let keys = one.all("dasVmConfig").filter(differs).flat_map(|entry| entry.all("key"));
        members.chain(keys).map(|vm| vm.text.clone()).collect::<Vec<_>>()
    };
    Some(only_in(old, new).into_iter().chain(only_in(new, old)).collect())
}

pub async fn compare(own: OwnVm<'_>, vm: &Object, hardware: &mut Hardware) -> Result<()> {
    let OwnVm { vcenter, scope, .. } = own;
    if !scope.manages_failover() {
        return Ok(());
    }
    let failover = scope.failover();
    let off = |message: &str| Err(Problem::new(Reason::HighAvailabilityOff, message));
    let Some(cluster) = Cluster::of(own, vm).await? else {
        hardware.high_availability =
            failover.map(|_| off("the VM's host is in no cluster; move it into one"));
        return Ok(());
    };
    let wanted = cluster.wanted(vcenter, scope);
    let is_on = |path| cluster.configuration.text_at(path) == "true";
    let behaviour = cluster.configuration.text_at("drsConfig.defaultVmBehavior");
    let migrates_vms =
        is_on("drsConfig.enabled") && !["manual", "partiallyAutomated"].contains(&behaviour);
    hardware.high_availability = failover.map(|_| {
        if !is_on("dasConfig.enabled") {
            off("vSphere HA is off in the VM's cluster; switch it on")
        } else if cluster.configuration.text_at("dasConfig.hostMonitoring") == "disabled" {
            off("host monitoring is off in the VM's cluster; switch it on")
        } else if !migrates_vms && !wanted.apart.is_empty() {
            let message = "DRS is off or not fully automated in the VM's cluster, so its rules separate no VMs; switch that on";
            Err(Problem::new(Reason::AntiAffinityNotEnforced, message))
        } else {
            Ok(String::new())
        }
    });
    hardware.settings.push(Setting::high_availability(cluster.current(), wanted));
    Ok(())
}

pub async fn apply(own: OwnVm<'_>, vm: &Object) -> Result<()> {
    let OwnVm { vcenter, scope, .. } = own;
    let Some(cluster) = Cluster::of(own, vm).await? else { return Ok(()) };
    let current = cluster.current();
    let wanted = cluster.wanted(vcenter, scope);
    let differs = |name: &str| current.apart.get(name) != wanted.apart.get(name);
    cluster.remove_rules(vcenter, |name| current.apart.contains_key(name) && differs(name)).await?;

    let operation = |name| el("dasVmConfigSpec").with("operation", name);
    // What else an administrator has set for the VM stays.
    let old = cluster.own_settings().and_then(|entry| entry.at("dasSettings"));
    let fields = old.into_iter().flat_map(|old| &old.children);
    let others: Vec<_> = fields.filter(|it| it.name() != "restartPriority").cloned().collect();
    let priority = match wanted.priority.as_deref() {
        _ if current.priority == wanted.priority => None,
        None if others.is_empty() => Some(
            operation("remove")
                .child(el("removeKey").typed("ManagedObjectReference").pointing_to(&vm.this)),
        ),
        priority => {
            let settings = el("dasSettings")
                .with("restartPriority", priority.unwrap_or(INHERITED))
                .and(others);
            Some(
                operation(if cluster.own_settings().is_some() { "edit" } else { "add" })
                    .child(el("info").to("key", &vm.this).child(settings)),
            )
        }
    };
    let rules =
        wanted.apart.iter().filter(|(name, _)| differs(name)).filter_map(|(name, other)| {
            let rule = el("info")
                .typed("ClusterAntiAffinityRuleSpec")
                .with("enabled", true)
                .with("name", name);
            Some(
                el("rulesSpec")
                    .with("operation", "add")
                    .child(rule.to("vm", &vm.this).to("vm", other.as_ref()?)),
            )
        });
    cluster.change(vcenter, priority.into_iter().chain(rules).collect()).await
}

/// What an administrator has set for the VM in its cluster, and vCenter would drop if it left.
pub async fn foreign_settings(own: OwnVm<'_>, vm: &Object) -> Result<Vec<String>> {
    let Some(cluster) = Cluster::of(own, vm).await? else { return Ok(Vec::new()) };
    let all = &cluster.configuration;
    let id = &*vm.this.id;
    let has_vm = |entry: &&Xml| entry.all("vm").any(|member| member.text == id);
    let rules = all.all("rule").filter(has_vm).filter(|rule| {
        rule.text_at("enabled") == "true" && !rule.text_at("name").starts_with("banlieue-")
    });
    let groups = all.all("group").filter(has_vm);
    let has_drs_override = all.all("drsVmConfig").any(|entry| entry.text_at("key") == id);
    let has_priority = !own.scope.manages_failover() && cluster.current().priority.is_some();
    Ok(rules
        .map(|rule| format!("the DRS rule {}", rule.text_at("name")))
        .chain(groups.map(|group| format!("the VM group {}", group.text_at("name"))))
        .chain(has_drs_override.then(|| "its DRS override".into()))
        .chain(has_priority.then(|| "its HA restart priority".into()))
        .collect())
}

/// For a VM that leaves its cluster. vCenter drops its priority, and would leave its rules with one member.
pub async fn remove(own: OwnVm<'_>, vm: &Object) -> Result<()> {
    let Some(cluster) = Cluster::of(own, vm).await? else { return Ok(()) };
    cluster
        .remove_rules(own.vcenter, |name| {
            name.starts_with(&cluster.prefix) || own.scope.identity.is_avoided_by(name)
        })
        .await
}
