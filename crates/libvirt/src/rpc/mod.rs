//! libvirt's remote protocol: XDR messages over any byte stream.

mod agent;
mod calls;
mod changes;
mod connection;
mod error;
mod frame;
mod snapshots;
mod types;
mod xdr;

pub use calls::{AddressQuery, Event};
pub use changes::{Job, MigrationRequest};
pub use connection::Connection;
pub use types::{Domain, Pool, Volume};
