//! An API server in memory, with versions, patches, status, finalizers, owner collection and watches
//! that can lag. It has no RBAC, and of the chart's policies only those that refuse deletions.

mod client;
mod collector;
mod kinds;
mod patch;
mod request;
mod server;
mod watch;

pub(crate) use self::client::client;
pub(crate) use self::collector::collect;
pub use self::kinds::{Kind, kind, kinds};
pub(crate) use self::patch::merge;
pub(crate) use self::request::Request;
pub(crate) use self::server::{ApiServer, Key};
pub(crate) use self::watch::Stream;

use serde_json::Value;

/// The string in `value`, or an empty one.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The items of `value`, or none.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn is_deleting(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}
