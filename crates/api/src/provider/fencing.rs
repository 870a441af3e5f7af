//! Which of a Provider's hosts answer, and which are known to be off.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Connection, FailureDomain, MaintenanceMode, Provider, Unavailable};
use crate::condition::{ConditionType, Status};
use crate::schema;

pub const FENCING_LIMIT: usize = 64;
pub const FENCING_MESSAGE_LIMIT: usize = 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Fencing {
    /// A libvirt host or a Proxmox node, by the name of its failure domain.
    #[schemars(length(min = 1, max = 253))]
    pub failure_domain: String,
    /// The host's BMC. The endpoint is `https://BMC`, or `https://BMC/redfish/v1/Systems/ID` if that has several systems. The Secret has the keys `username` and `password`.
    #[schemars(transform = schema::rule(
        "self.endpoint.startsWith('https://') && has(self.credentialsRef)",
        "needs an https endpoint and a credentialsRef",
    ))]
    pub redfish: Connection,
    /// How long the host must have been silent before it is powered off. Unset means 60.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 5, max = 86_400))]
    pub after_seconds: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FencingReport {
    /// The failure domain's name.
    #[schemars(length(max = 253))]
    pub failure_domain: String,
    /// `Armed`: the host and its BMC answer. `Unusable`: the BMC could not power it off. `Silent`: the host does not answer. `Off`: the BMC has confirmed a power-off, and the host is fenced until it answers again.
    pub state: FencingState,
    /// What stands in the way of a power-off.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = FENCING_MESSAGE_LIMIT))]
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FencingState {
    Armed,
    Unusable,
    Silent,
    Off,
}

impl Fencing {
    pub fn delay(&self) -> Duration {
        Duration::from_secs(self.after_seconds.unwrap_or(60).into())
    }
}

impl Provider {
    pub fn fencing_reports(&self) -> &[FencingReport] {
        self.status.as_ref().map_or(&[], |status| &status.fencing)
    }

    /// The failure domains that are off, by a person's word or by a BMC's.
    pub fn fenced(&self) -> impl Iterator<Item = &str> {
        let declared = self.spec.maintenance.iter();
        let declared = declared.filter(|it| it.mode == MaintenanceMode::OutOfService);
        let confirmed = self.fencing_reports().iter().filter(|it| it.state == FencingState::Off);
        declared.map(|it| &*it.failure_domain).chain(confirmed.map(|it| &*it.failure_domain))
    }

    pub fn has_fenced(&self, domain: &str) -> bool {
        self.fenced().any(|name| name == domain)
    }

    pub fn is_wholly_fenced(&self) -> bool {
        let domains = self.failure_domains();
        !domains.is_empty() && domains.iter().all(|domain| self.has_fenced(&domain.name))
    }

    /// Whether the failure domain answered when its provider last looked.
    pub fn reaches(&self, domain: &FailureDomain) -> bool {
        let mut conditions = self.status.iter().map(|status| &status.conditions);
        conditions.any(|it| it.is(ConditionType::ProviderReachable, Status::True))
            && domain.unavailable != Some(Unavailable::Offline)
    }
}
