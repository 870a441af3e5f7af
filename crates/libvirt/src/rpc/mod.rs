//! libvirt's remote protocol: XDR messages over any byte stream.

/// Gives [`Connection`] a method for each row, which reads
/// `fn NAME(PARAMETERS) -> REPLY = DEADLINE(PROCEDURE NUMBER, WHAT IS SENT);`.
macro_rules! procedures {
    ($($(#[$doc:meta])* fn $name:ident($($parameter:ident: $type:ty),*) -> $reply:ty
        = $deadline:ident($number:literal, $sent:expr);)+) => {
        impl Connection {$(
            $(#[$doc])*
            pub async fn $name(&self, $($parameter: $type),*) -> Result<$reply> {
                self.call_within($deadline, $number, $sent).await
            }
        )+}
    };
}

mod agent;
mod calls;
mod changes;
mod connection;
mod error;
mod frame;
mod guests;
mod helpers;
mod snapshots;
mod types;
mod xdr;

pub use self::calls::Keep;
pub use calls::{AddressQuery, Event};
pub use changes::{Job, MigrationRequest, NUMBER};
pub use connection::Connection;
pub use error::{cannot_reach_peer, is_console_taken, is_larger_than_its_disk, lacks_direct_io};
pub use types::{Domain, Pool, Volume};
