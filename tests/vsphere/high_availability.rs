//! Restart priority and DRS rules.

use anyhow::Result;
use banlieue_lab::kubectl::text;
use serde_json::{Value, json};

use super::VSphere;
use crate::facts::assert_mentions;
use crate::rig::{Rig, merged};

#[test]
fn a_class_sets_the_priority_and_each_pair_gets_a_rule() -> Result<()> {
    let rig = Rig::<VSphere>::new("ha")?;
    let class =
        |settings: Value| rig.kubectl.apply(&rig.class(json!({"highAvailability": settings})));
    // The priorities, and how many VMs each rule has.
    let configured = || -> Result<(Vec<String>, Vec<usize>)> {
        let cluster =
            rig.hypervisor.scope.govc.collect("/DC0/host/DC0_C0 configurationEx")?.remove(0);
        let list =
            |name: &str| cluster["configurationEx"][name].as_array().cloned().unwrap_or_default();
        let priorities = list("DasVmConfig")
            .iter()
            .map(|entry| text(&entry["DasSettings"]["RestartPriority"]))
            .collect();
        Ok((
            priorities,
            list("Rule").iter().map(|rule| rule["Vm"].as_array().map_or(0, Vec::len)).collect(),
        ))
    };
    let expect = |priorities: &[&str], rules: usize| {
        banlieue_lab::process::poll(|| {
            let found = configured()?;
            anyhow::ensure!(found.0 == priorities && found.1 == vec![2; rules], "{found:?}");
            Ok(())
        })
    };
    class(json!({"enabled": true, "restartPriority": "High"}))?;
    let rule = json!({"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "host", "mode": "preferred"});
    let spec = json!({"placement": {"antiAffinity": [rule]}, "updatePolicy": {"class": "Follow"}});
    let twin =
        |name| merged(rig.vm(name, spec.clone()), json!({"metadata": {"labels": {"app": "db"}}}));
    rig.kubectl.apply(&json!([twin("a"), twin("b"), twin("c")]))?;
    expect(&["high"; 3], 3)?;
    assert_mentions(
        rig.kubectl.await_condition("vm/c", "HighlyAvailable", "HighAvailabilityOff")?,
        &["vSphere HA"],
    );

    class(json!({"enabled": true}))?;
    expect(&["medium"; 3], 3)?;
    class(Value::Null)?;
    expect(&[], 0)?;
    class(json!({"enabled": true}))?;
    expect(&["medium"; 3], 3)?;
    rig.kubectl.delete("vm/b")?;
    assert_eq!(configured()?.1, [2]);
    rig.kubectl.delete("vm --all")?;
    assert_eq!(configured()?.1, [0; 0]);
    rig.assert_nothing_left()
}
