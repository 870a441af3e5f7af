//! The vSphere backend: a client of vCenter's SOAP API, and the [`VSphere`] backend on it.

mod backend;
mod configure;
mod create;
mod destroy;
mod devices;
mod discover;
mod guest;
mod hardware;
mod inventory;
mod leftovers;
mod mark;
mod observe;
mod site;
mod soap;
mod tags;
mod template;
mod watch;

pub use backend::VSphere;

use banlieue_provider::{BackendError, ErrorKind};

type Result<T> = std::result::Result<T, BackendError>;
type Subject<'a> = banlieue_provider::Subject<'a, VSphere>;

fn fail<T>(kind: ErrorKind, message: impl Into<String>) -> Result<T> {
    Err(BackendError::new(kind, message))
}
