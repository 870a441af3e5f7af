//! Puts requests to `check_soap.py`.

use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, ensure};
use parking_lot::Mutex;
use serde_json::json;

use crate::checkout;
use crate::process::Daemon;

static CHECKER: LazyLock<Result<Mutex<Daemon>>> = LazyLock::new(|| {
    let mut command = Command::new("lab-python");
    command.args([checkout("crates/lab/scripts/check_soap.py"), checkout("docs/vsphere.md")]);
    Daemon::start("check_soap", &mut command).map(Mutex::new)
});

/// Fails with what vCenter 7.0 would refuse in the form of a request.
pub fn check_request(envelope: &str) -> Result<()> {
    let checker = CHECKER.as_ref().map_err(|error| anyhow!("{error:#}"))?;
    let verdict = checker.lock().ask(&json!(envelope).to_string(), |_| true)?;
    ensure!(verdict == "ok", "{verdict}");
    Ok(())
}
