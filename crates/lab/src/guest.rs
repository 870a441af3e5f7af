//! Looks inside a guest, through its agent.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::host::Virsh;
use crate::process::{poll, run};

pub struct Guest {
    pub virsh: Virsh,
    pub domain: String,
}

impl Guest {
    /// Runs a shell script, and returns what it printed.
    pub fn run(&self, script: &str) -> Result<String> {
        let arguments = json!({"path": "/bin/sh", "arg": ["-c", format!("exec 2>&1; {script}")], "capture-output": true});
        let pid = poll(|| self.ask("guest-exec", &arguments))?;
        let status = poll(|| {
            Some(self.ask("guest-exec-status", &pid)?)
                .filter(|status| status["exited"] == true)
                .context("still running")
        })?;
        let output = BASE64_STANDARD.decode(status["out-data"].as_str().unwrap_or_default())?;
        let output = String::from_utf8_lossy(&output).trim().to_owned();
        ensure!(status["exitcode"] == 0, "`{script}` failed in {}: {output}", self.domain);
        Ok(output)
    }

    pub fn boot_id(&self) -> Result<String> {
        self.run("cat /proc/sys/kernel/random/boot_id")
    }

    /// Returns once cloud-init has finished, with the errors that it met.
    pub fn await_cloud_init(&self) -> Result<Value> {
        let result = poll(|| self.run("sleep 2; cat /run/cloud-init/result.json"))?;
        Ok(serde_json::from_str::<Value>(&result)?["v1"]["errors"].take())
    }

    fn ask(&self, command: &str, arguments: &Value) -> Result<Value> {
        let request = json!({"execute": command, "arguments": arguments}).to_string();
        let reply = run(self
            .virsh
            .command("qemu-agent-command --timeout 60")
            .args([&self.domain, &request]))?;
        Ok(serde_json::from_str::<Value>(&reply)?["return"].take())
    }
}
