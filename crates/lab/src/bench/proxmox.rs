//! Many VMs on the simulator, beside the least that its task times allow, and the traffic at rest.

use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use banlieue_lab::pve::{Options, Simulator};
use serde_json::json;

use super::fleet::Fleet;

const IN_FLIGHT: u32 = 4;
const NODES: u32 = 3;
/// A linked clone and a start then take 2 s each, and a VM's tasks 6 s in all.
const PACE: Duration = Duration::from_millis(500);
const SETTLING: Duration = Duration::from_secs(30);
const REST: Duration = Duration::from_secs(120);

pub fn run(binary: PathBuf) -> Result<()> {
    let (simulator, fleet) = start(&binary, PACE)?;
    let taken = fleet.create(200)?;
    let work: Duration =
        simulator.tasks().iter().filter_map(|task| Some(task.ended? - task.started)).sum();
    let floor = work / (NODES * IN_FLIGHT);
    println!(
        "200 VMs Ready in {:.1} s; their tasks, spread evenly over {NODES} nodes of {IN_FLIGHT}, take {:.1} s",
        taken.as_secs_f64(),
        floor.as_secs_f64()
    );
    println!("ratio {:.2} (target: at most 1.25)", taken.div_duration_f64(floor));
    rest(&simulator, fleet, 200)?;

    let (simulator, mut fleet) = start(&binary, Duration::from_millis(5))?;
    fleet.create(2000)?;
    // This many VMs came faster than their addresses are asked for. A new provider asks them all.
    thread::sleep(Duration::from_secs(3));
    fleet.restart_provider()?;
    rest(&simulator, fleet, 2000)
}

pub fn start(binary: &Path, pace: Duration) -> Result<(Simulator, Fleet)> {
    let simulator =
        Simulator::with_least_role(Options { pace, nodes: NODES as usize, ..Options::default() })?;
    let provider = json!({"providerClassRef": {"name": "proxmox"}, "connection": simulator.connection()?, "maxInFlight": IN_FLIGHT});
    let targets = [json!({"storage": "local-lvm"}), json!({"bridge": "vmbr0"})];
    let fleet = Fleet::start(binary.into(), provider, Simulator::token(), targets, "9000")?;
    Ok((simulator, fleet))
}

fn rest(simulator: &Simulator, fleet: Fleet, count: usize) -> Result<()> {
    fleet.await_all(count, "GuestReady")?;
    thread::sleep(SETTLING);
    let started = Instant::now();
    thread::sleep(REST);
    let requests = simulator.requests().iter().filter(|request| request.at >= started).count();
    let rate = requests as f64 / started.elapsed().as_secs_f64();
    println!("{count} VMs at rest: {rate:.2} requests a second (target: at most 2)");
    Ok(())
}
