//! Pools and claims, mostly on the Proxmox simulator, whose VMs are cheap.

pub mod claimed;
mod templates;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use banlieue_lab::kubectl::{condition, has_condition, text};
use banlieue_lab::proxy::Proxy;
use serde_json::{Value, json};

use crate::conformance::Hypervisor;
use crate::environment::{Link, TestCluster, new_installation};
use crate::facts::{assert_contains, assert_mentions, reports};
use crate::proxmox::{Proxmox, SharedStorage};
use crate::rig::{Rig, merged, object};

type Pve = Proxmox<SharedStorage>;

fn name_of(object: &Value) -> String {
    text(&object["metadata"]["name"])
}

fn claim(name: &str, spec: Value) -> Value {
    object("VirtualMachineClaim", name, merged(json!({"poolRef": {"name": "ci"}}), spec))
}

impl<H: Hypervisor> Rig<H> {
    pub fn pool(&self, name: &str, patch: Value) -> Value {
        let spec = json!({"template": {"spec": self.vm("", json!({}))["spec"]}, "readiness": "InfrastructureReady", "warmReplicas": 2, "maxReplicas": 6});
        object("VirtualMachinePool", name, merged(spec, patch))
    }

    pub fn await_available(&self, pool: &str, count: u64) -> Result<Value> {
        self.kubectl.await_that(&format!("vmpool/{pool}"), |pool| {
            has_condition(pool, "Warm", "True")
                && pool["status"]["available"].as_u64().unwrap_or(0) == count
        })
    }

    /// Creates a claim, and gives its VM's name.
    pub fn bind(&self, name: &str, spec: Value) -> Result<String> {
        self.kubectl.apply(&claim(name, spec))?;
        let bound = self
            .kubectl
            .await_that(&format!("vmclaim/{name}"), |claim| claim["status"]["phase"] == "Bound")?;
        Ok(text(&bound["status"]["virtualMachineRef"]["name"]))
    }

    fn members(&self) -> Result<BTreeSet<String>> {
        Ok(self
            .kubectl
            .list("vm")?
            .iter()
            .filter(|vm| vm["metadata"]["deletionTimestamp"].is_null())
            .map(name_of)
            .collect())
    }

    fn await_all_gone(&self, names: &BTreeSet<String>) -> Result<()> {
        names.iter().try_for_each(|name| self.kubectl.await_gone(&format!("vm/{name}")))
    }
}

#[test]
fn two_hundred_claims_race_for_fifty_members_while_the_controller_is_killed() -> Result<()> {
    let installation = new_installation()?;
    let mut rig = Rig::on(Arc::new(installation), Pve::prepare("claim-race")?, "claim-race")?
        .with_provider()?;
    let stopped = json!({"spec": {"desiredPowerState": "PoweredOff"}});
    rig.kubectl.apply(&rig.pool(
        "ci",
        json!({"warmReplicas": 50, "maxReplicas": 50, "maxSurge": 25, "template": stopped}),
    ))?;
    rig.await_available("ci", 50)?;
    Arc::get_mut(&mut rig.installation).unwrap().controller = None;

    let vms = rig.kubectl.watch("vm")?;
    rig.kubectl.send(
        "create",
        &(0..200).map(|number| claim(&format!("job{number:03}"), json!({}))).collect(),
    )?;
    let start = || rig.installation.role("controller", "--no-leader-elect");
    let mut holders = BTreeMap::new();
    let mut controllers = vec![start()?];
    let mut kills = 0;
    while holders.len() < 50 {
        let vm = vms.until(|vm| vm["metadata"]["labels"]["banlieue.io/claim"].is_string())?;
        let holder = text(&vm["metadata"]["labels"]["banlieue.io/claim"]);
        match holders.insert(name_of(&vm), holder.clone()) {
            Some(earlier) => assert_eq!(earlier, holder),
            // Two at once stand for an old leader that has not noticed its end.
            None if holders.len() % 8 == 1 => {
                controllers.clear();
                controllers.extend([start()?, start()?]);
                kills += 1;
            }
            None => {}
        }
    }
    assert_eq!(holders.values().max().unwrap(), "job049", "a claim was served out of turn");
    let claims = rig.kubectl.watch("vmclaim")?;
    let mut decided = BTreeMap::new();
    while decided.len() < 200 {
        let claim = claims.until(|claim| {
            has_condition(
                claim,
                "Bound",
                if *name_of(claim) < *"job050" { "True" } else { "NoMemberAvailable" },
            )
        })?;
        decided.insert(name_of(&claim), text(&claim["status"]["virtualMachineRef"]["name"]));
    }
    let bound: BTreeMap<_, _> = decided
        .into_iter()
        .filter(|(_, vm)| !vm.is_empty())
        .map(|(claim, vm)| (vm, claim))
        .collect();
    let labelled = rig
        .kubectl
        .list("vm")?
        .into_iter()
        .map(|vm| (name_of(&vm), text(&vm["metadata"]["labels"]["banlieue.io/claim"])));
    assert_eq!((&bound, &labelled.collect(), kills), (&holders, &holders, 7));
    assert_mentions(
        rig.kubectl.await_condition("vmpool/ci", "Capacity", "MaxReplicasReached")?,
        &["maxReplicas"],
    );

    controllers.truncate(1);
    rig.kubectl.delete("vmclaim/job000")?;
    assert!(!holders.contains_key(&rig.bind("job050", json!({}))?));
    assert_eq!(rig.hypervisor.vms()?.len(), 50);
    Ok(())
}

#[test]
fn claims_keep_their_order_while_the_cache_of_vms_is_behind() -> Result<()> {
    let installation = Arc::new(new_installation()?);
    let mut rig =
        Rig::on(installation, Pve::prepare("claim-lag")?, "claim-lag")?.with_provider()?;
    rig.kubectl.apply(&rig.pool("ci", json!({"maxReplicas": 2})))?;
    rig.await_available("ci", 2)?;
    let launch = rig.installation.launch_of_role("controller")?.with("--no-leader-elect");
    let proxy = Proxy::kubernetes(&launch.kubeconfig)?;
    let lagging = launch.start()?;
    lagging.await_line(0, |line| line.ends_with("watching"))?;

    proxy.stall_watch_of("virtualmachines");
    let first = rig.bind("a", json!({}))?;
    Arc::get_mut(&mut rig.installation).unwrap().controller = None;
    rig.kubectl.apply(&json!([claim("b", json!({})), claim("c", json!({}))]))?;
    let last =
        rig.kubectl.await_that("vmclaim/c", |claim| claim["status"]["conditions"].is_array())?;
    assert_eq!(condition(&last, "Bound")["reason"], "NoMemberAvailable");
    proxy.stall_watches(false);
    assert_ne!(rig.bind("b", json!({}))?, first);
    Ok(())
}

pub fn a_pool_scales_and_renews_its_members_without_running_low<H: Hypervisor>() -> Result<()> {
    let rig = Rig::<H>::new("renewal")?;
    rig.kubectl.apply(&rig.pool("ci", json!({"warmReplicas": 1, "readiness": "GuestReady"})))?;
    rig.await_available("ci", 1)?;
    for count in [3, 2] {
        rig.kubectl.run(&format!("scale vmpool/ci --replicas={count}"))?;
        rig.await_available("ci", count)?;
    }
    let claimed = rig.bind("job", json!({"subject": {"issuer": "ci.example", "id": "7"}}))?;
    assert_eq!(
        rig.kubectl.get(&format!("vm/{claimed}"))?["metadata"]["annotations"]["banlieue.io/claim-subject-id"],
        "7"
    );
    rig.kubectl.await_that("vmpool/ci", |pool| {
        pool["status"]["claimed"] == 1 && pool["status"]["available"] == 2
    })?;

    let history = rig.kubectl.watch("vmpool/ci")?;
    history.until(|_| true)?;
    let edits = [
        (format!("vmi/{}", rig.name), json!({"osVersion": "2"})),
        ("vmpool/ci".into(), json!({"template": {"labels": {"team": "a"}}})),
        ("vmpool/ci".into(), json!({"maxIdleSeconds": 4})),
    ];
    for (what, spec) in edits {
        let mut old = rig.members()?;
        old.remove(&claimed);
        rig.kubectl.patch(&what, &json!({"spec": spec}))?;
        rig.await_all_gone(&old)?;
    }
    rig.kubectl.delete("vmpool/ci")?;
    history.until(|pool| {
        assert!(pool["status"]["available"].as_u64() >= Some(2), "{pool:#}");
        pool["metadata"]["deletionTimestamp"].is_string()
    })?;

    assert_eq!(rig.hypervisor.vms()?, [rig.seen(&claimed)?]);
    assert_eq!(rig.kubectl.get("vmclaim/job")?["status"]["phase"], "Bound");
    rig.kubectl.delete("vmclaim/job")?;
    rig.assert_nothing_left()
}

pub fn a_claim_says_what_it_waits_for_and_ends_with_its_time_or_its_vm<H: Hypervisor>() -> Result<()>
{
    let rig = Rig::<H>::new("claim-ends")?;
    let by_label = json!({"poolRef": null, "poolSelector": {"matchLabels": {"size": "small"}}});
    rig.kubectl.apply(&json!([
        claim("brief", json!({"ttlSeconds": 2})),
        claim("picky", by_label.clone())
    ]))?;
    rig.kubectl.await_condition("vmclaim/brief", "Bound", "PoolNotFound")?;
    rig.kubectl.await_condition("vmclaim/picky", "Bound", "NoPoolMatches")?;
    let history = rig.kubectl.watch("vmclaim/brief")?;
    history.until(|_| true)?;
    rig.kubectl.apply(&merged(
        rig.pool("ci", json!({})),
        json!({"metadata": {"labels": {"size": "small"}}}),
    ))?;
    let expired = history.until(|claim| has_condition(claim, "Bound", "Expired"))?;
    rig.kubectl.await_gone("vmclaim/brief")?;
    assert!(
        !rig.kubectl
            .exists(&format!("vm/{}", text(&expired["status"]["virtualMachineRef"]["name"])))?
    );

    rig.kubectl.delete(&format!("vm/{}", rig.bind("picky", by_label)?))?;
    rig.kubectl.await_condition("vmclaim/picky", "Bound", "MemberLost")?;
    rig.await_available("ci", 2)?;
    assert_eq!(rig.kubectl.get("vmclaim/picky")?["status"]["phase"], "Failed");
    let refusal = rig.kubectl.patch("vmclaim/picky", &json!({"spec": {"ttlSeconds": 9}}));
    assert_mentions(format!("{refusal:?}"), &["Invalid"]);

    // Removing the label does not return a VM, and a restored claim finds its own.
    let used = rig.bind("job", json!({}))?;
    rig.kubectl.run(&format!("label vm/{used} banlieue.io/claim-"))?;
    rig.kubectl.patch("vmclaim/job --subresource=status", &json!({"status": null}))?;
    assert_eq!(rig.bind("job", json!({}))?, used);
    rig.kubectl.send("replace", &claim("job", json!({})))?;
    rig.kubectl.await_that("vmclaim/job", |claim| claim["metadata"]["finalizers"].is_array())?;
    rig.kubectl.delete("vmpool/ci")?;
    assert_eq!(rig.members()?, [used].into());
    rig.kubectl.delete("vmclaim/job vmclaim/picky")?;
    rig.assert_nothing_left()
}

pub fn a_strategy_chooses_the_pool_and_members_may_outlast_their_image<H: Hypervisor>() -> Result<()>
{
    let rig = Rig::<H>::new("strategies")?;
    for (pool, warm) in [("old", 1), ("big", 2)] {
        let spec = json!({"warmReplicas": warm, "recycleOnImageChange": false});
        rig.kubectl.apply(&rig.pool(pool, spec))?;
        rig.await_available(pool, warm)?;
    }
    let members = rig.members()?;
    let before = rig.kubectl.get("vmpool/big")?;
    rig.kubectl.patch(&format!("vmi/{}", rig.name), &json!({"spec": {"osVersion": "2"}}))?;
    rig.kubectl.await_that("vmpool/big", |pool| {
        pool["status"]["imageRevision"] != before["status"]["imageRevision"]
    })?;
    assert_eq!(rig.members()?, members);
    for (claim, strategy, pool) in [("a", "MostAvailable", "big"), ("b", "Spread", "old")] {
        let spec =
            json!({"poolRef": null, "poolSelector": {}, "selection": {"strategy": strategy}});
        let vm = rig.bind(claim, spec)?;
        assert!(vm.starts_with(pool) && members.contains(&vm), "{strategy} took {vm}");
    }
    rig.kubectl.delete("vmpool/old vmpool/big vmclaim/a vmclaim/b")?;
    rig.assert_nothing_left()
}

pub fn an_address_is_held_until_its_vm_is_gone<H: Hypervisor>() -> Result<()> {
    let mut rig = Rig::<H>::new("pool-addresses")?;
    let addressing = json!({"interface": "lan", "rangeStart": "192.0.2.10", "rangeEnd": "192.0.2.11", "prefix": 24});
    rig.kubectl.apply(&rig.pool("ci", json!({"addressing": addressing})))?;
    rig.await_available("ci", 2)?;
    let addresses = |rig: &Rig<H>| -> Result<BTreeMap<_, _>> {
        Ok(rig
            .kubectl
            .list("vm")?
            .iter()
            .map(|vm| (name_of(vm), text(&vm["spec"]["networkOverrides"][0]["static"]["address"])))
            .collect())
    };
    let before = addresses(&rig)?;
    let used = rig.bind("job", json!({}))?;
    rig.provider_process = None;
    rig.kubectl.run("delete vmclaim/job --wait=false")?;
    let pool = rig.kubectl.await_that("vmpool/ci", |pool| pool["status"]["replicas"] == 1)?;
    assert!(
        has_condition(&pool, "Capacity", "AddressRangeExhausted") && addresses(&rig)? == before
    );

    rig.start_provider()?;
    rig.await_available("ci", 2)?;
    let after = addresses(&rig)?;
    assert!(!after.contains_key(&used));
    assert_eq!(
        after.values().map(String::as_str).collect::<BTreeSet<_>>(),
        ["192.0.2.10", "192.0.2.11"].into()
    );
    rig.kubectl.delete("vmpool/ci")?;
    rig.assert_nothing_left()
}

pub fn members_that_never_become_ready_are_deleted_and_the_pool_says_why<H: Hypervisor>()
-> Result<()> {
    let rig = Rig::<H>::new("failing-pool")?;
    let nowhere = json!({"spec": {"placement": {"failureDomainSelector": {"matchLabels": {"host": "none"}}}}});
    rig.kubectl
        .apply(&rig.pool("ci", json!({"provisioningTimeoutSeconds": 2, "template": nowhere})))?;
    rig.kubectl.await_that("vmpool/ci", |pool| {
        has_condition(pool, "Warm", "MembersFailing")
            && reports(pool, &["failureDomainSelector"])
            && pool["status"]["replicas"].as_u64().unwrap_or(0) == 0
    })?;
    rig.kubectl.apply(&rig.pool("ci", json!({})))?;
    rig.await_available("ci", 2)?;
    rig.kubectl.delete("vmpool/ci")?;
    rig.assert_nothing_left()
}

pub fn members_on_an_unreachable_provider_are_not_handed_out_and_are_replaced_elsewhere<
    H: Hypervisor,
>() -> Result<()> {
    let rig = Rig::<H>::new("pool-outage")?;
    rig.kubectl.apply(&rig.pool("ci", json!({})))?;
    rig.await_available("ci", 2)?;
    let stranded = rig.members()?;
    rig.hypervisor.proxy().cut();
    rig.kubectl
        .await_that("vmpool/ci", |pool| pool["status"]["available"].as_u64().unwrap_or(0) == 0)?;
    rig.kubectl.apply(&claim("job", json!({})))?;
    rig.kubectl.await_condition("vmclaim/job", "Bound", "NoMemberAvailable")?;

    let other = H::prepare(&rig.name)?;
    rig.kubectl.apply(&merged(
        rig.provider(other.provider_spec()),
        json!({"metadata": {"name": "other"}}),
    ))?;
    let _process = rig.installation.start_provider(&rig.name, "other")?;
    assert!(!stranded.contains(&rig.bind("job", json!({}))?));
    rig.kubectl.await_that("vmpool/ci", |pool| {
        pool["status"]["claimed"] == 1 && pool["status"]["available"] == 2
    })?;
    assert_eq!(other.vms()?.len(), 3);

    rig.hypervisor.proxy().reconnect();
    rig.await_all_gone(&stranded)?;
    rig.assert_nothing_left()
}

#[test]
fn members_of_a_dead_provider_are_neither_handed_out_nor_deleted() -> Result<()> {
    let mut rig = Rig::<Pve>::bare("pool-dead")?;
    rig.kubectl.apply(&json!([
        rig.class(json!({})),
        rig.image(json!({})),
        rig.provider(json!({}))
    ]))?;
    // Only a provider that holds a Lease can be missed.
    rig.provider_process = Some(rig.installation.provider(&rig.name, "host", "")?);
    rig.kubectl.apply(&rig.pool("ci", json!({})))?;
    rig.await_available("ci", 2)?;
    let members = rig.members()?;
    rig.provider_process = None;
    rig.kubectl.await_that("vmpool/ci", |pool| pool["status"]["available"] == 0)?;
    rig.kubectl.apply(&claim("job", json!({})))?;
    rig.kubectl.await_condition("vmclaim/job", "Ready", "NoMemberAvailable")?;
    assert!(rig.members()?.is_superset(&members));
    assert_contains(
        rig.on_terminal(&format!("explain {}", members.first().unwrap()), 1)?,
        "get pods",
    );

    rig.start_provider()?;
    rig.bind("job", json!({}))?;
    rig.kubectl.delete("vmpool/ci vmclaim/job")?;
    rig.assert_nothing_left()
}
