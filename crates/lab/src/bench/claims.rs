//! From a claim's creation until a watch shows it Bound, beside as many writes by a bare client.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use banlieue_lab::kubectl::has_condition;
use serde_json::json;

use super::bare_client::BareClient;
use super::fleet::object;

const CLAIMS: usize = 300;
const WARM: usize = 20;
const API: &str = "/apis/banlieue.io/v1alpha1";

pub fn run(binary: PathBuf) -> Result<()> {
    let (_simulator, fleet) = super::proxmox::start(&binary, Duration::from_millis(5))?;
    let kubectl = fleet.kubectl();
    let client = BareClient::new(kubectl.kubeconfig())?;
    let mut send = client.connect()?;
    let template = json!({"spec": {"classRef": {"name": "bench"}, "imageRef": {"name": "bench"}}});
    let pool = json!({"template": template, "readiness": "GuestReady", "warmReplicas": WARM, "maxReplicas": WARM + CLAIMS, "maxSurge": 4});
    kubectl.apply(&object("VirtualMachinePool", "bench", pool))?;
    let shape = kubectl.get("vmclass/bench")?["spec"].take();
    let [pools, claims, classes] =
        [kubectl.watch("vmpool")?, kubectl.watch("vmclaim")?, kubectl.watch("vmclass")?];

    let mut ours = Vec::new();
    let mut floor = Vec::new();
    for number in 0..CLAIMS {
        pools.until(|pool| {
            has_condition(pool, "Warm", "True")
                && pool["status"]["claimed"].as_u64().unwrap_or(0) == number as u64
        })?;
        let name = format!("n{number}");
        let started = Instant::now();
        // The claim, its note of the member, the member, and the claim's status.
        send("POST", &format!("{API}/vmclasses"), &object("VMClass", &name, shape.clone()))?;
        for step in ["1", "2", "3"] {
            send(
                "PATCH",
                &format!("{API}/vmclasses/{name}"),
                &json!({"metadata": {"labels": {"step": step}}}),
            )?;
        }
        classes.until(|class| {
            class["metadata"]["name"] == *name && class["metadata"]["labels"]["step"] == "3"
        })?;
        floor.push(started.elapsed());

        let claim = object("VirtualMachineClaim", &name, json!({"poolRef": {"name": "bench"}}));
        let started = Instant::now();
        send("POST", &format!("{API}/namespaces/default/virtualmachineclaims"), &claim)?;
        claims.until(|claim| {
            claim["metadata"]["name"] == *name && claim["status"]["phase"] == "Bound"
        })?;
        ours.push(started.elapsed());
    }
    for (name, mut times) in
        [("claim to Bound (target: 99% within 100 ms)", ours), ("four bare writes", floor)]
    {
        times.sort();
        let [median, p99, slowest] =
            [CLAIMS / 2, CLAIMS * 99 / 100, CLAIMS].map(|rank| times[rank - 1]);
        println!(
            "{name}: median {median:.1?}, 99th percentile {p99:.1?}, slowest {slowest:.1?} of {CLAIMS}"
        );
    }
    Ok(())
}
