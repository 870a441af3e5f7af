//! Sets the simulator up the way that the manual says, so that every test also tries the manual.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Options, Simulator, TOKEN_ID, TOKEN_SECRET, Version};
use crate::checkout;
use crate::http::certificates;

/// The privileges that the manual's `pveum` lines give on this version.
pub fn least_privileges(version: Version) -> Result<Vec<String>> {
    let manual = std::fs::read_to_string(checkout("docs/proxmox.md"))?.replace("\\\n", " ");
    let other = if version == Version::V8 { "# on 9" } else { "# on 8" };
    let lines =
        manual.lines().filter(|line| line.starts_with("pveum role") && !line.ends_with(other));
    let lists = lines.filter_map(|line| line.split('"').nth(1));
    let privileges: Vec<_> = lists.flat_map(str::split_whitespace).map(String::from).collect();
    ensure!(!privileges.is_empty(), "the manual has no pveum lines");
    Ok(privileges)
}

impl Simulator {
    pub fn with_least_role(options: Options) -> Result<Self> {
        let privileges = least_privileges(options.version)?;
        let simulator = Self::start(options)?;
        simulator.grant("/", &privileges.iter().map(String::as_str).collect::<Vec<_>>())?;
        Ok(simulator)
    }

    /// A Provider's `connection`, with its credentials in the Secret `login`.
    pub fn connection(&self) -> Result<Value> {
        let endpoint = format!("https://{}", self.address("pve1"));
        Ok(
            json!({"endpoint": endpoint, "credentialsRef": {"name": "login"}, "caBundle": {"inline": certificates()?.ca}}),
        )
    }

    pub fn token() -> Value {
        json!({"username": TOKEN_ID, "tokenValue": TOKEN_SECRET})
    }
}
