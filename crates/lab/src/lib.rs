//! A real Kubernetes control plane, real libvirt hosts and simulators of the other backends, for the
//! tests, the demo and the benchmarks. It runs inside `scripts/isolate.sh`, which is what cleans up.

pub mod api_server;
pub mod bmc;
pub mod ceph;
pub mod cluster;
pub mod fuzz;
pub mod guest;
pub mod host;
pub mod http;
pub mod kubectl;
pub mod live;
pub mod process;
pub mod proxy;
pub mod pve;
pub mod replica;
pub mod roles;
pub mod s3;
pub mod screen;
pub mod terminal;
pub mod vcsim;
pub mod webhook;

use std::path::{Path, PathBuf};
use std::time::Duration;

/// The lab's own address, on the bridge that joins its hosts.
pub const ADDRESS: &str = "10.213.0.1";

/// How long any one wait may take before it counts as a failure. Emulated guests share two cores.
/// `BANLIEUE_LAB_PATIENCE` gives other seconds, for a test that is expected to fail.
pub fn wait_timeout() -> Duration {
    let seconds = std::env::var("BANLIEUE_LAB_PATIENCE").ok().and_then(|text| text.parse().ok());
    Duration::from_secs(seconds.unwrap_or(600))
}

/// A path in the lab's state. Fails outside the lab, so that nothing runs on the bare machine.
pub fn state(path: impl AsRef<Path>) -> anyhow::Result<PathBuf> {
    let root = Path::new("/run/lab");
    anyhow::ensure!(
        root.join("images").is_dir(),
        "this runs inside the lab; use make e2e, make demo or make bench"
    );
    Ok(root.join(path))
}

/// A path in the checkout.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}
