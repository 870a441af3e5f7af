//! The Jobs that run after a VM is created, and before it is destroyed.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::{NameRef, is_default};
use crate::schema;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Hooks {
    /// Runs once, when the VM first runs and has an address. The VM is not Ready until it has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub post_create: Option<Hook>,
    /// Runs when the VirtualMachine is deleted. The VM is left as it is until the hook has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pre_delete: Option<Hook>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    /// The container's image.
    #[schemars(length(min = 1, max = 512))]
    pub image: String,
    /// The program and its arguments. By default, the image's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 16_384)))]
    pub command: Vec<String>,
    /// Environment variables, beside `VM_NAME`, `VM_NAMESPACE`, `VM_ADDRESS` and `VM_ADDRESSES`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(transform = schema::rule(
        "self.all(name, name.matches('^[A-Za-z_][A-Za-z0-9_]*$') && !name.startsWith('VM_'))",
        "a name has only letters, digits and underscores, and does not begin with VM_",
    ))]
    pub env: BTreeMap<String, String>,
    /// A Secret whose keys become environment variables.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<NameRef>,
    /// The pod's ServiceAccount. Without one it gets no token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::object_name)]
    pub service_account_name: Option<String>,
    /// The user to run as. By default the image's, which must be a number other than 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub run_as_user: Option<u32>,
    /// How long the Job may take, with its two retries. Unset means 600.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 86_400))]
    pub deadline_seconds: Option<u32>,
    /// With `Fail`, the VM waits for a Job that succeeds. With `Ignore`, it goes on with a warning. Unset means `Fail`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failure_policy: FailurePolicy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FailurePolicy {
    #[default]
    Fail,
    Ignore,
}
