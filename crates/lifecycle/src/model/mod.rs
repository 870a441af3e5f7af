//! The values that decisions and backends share.

mod calls;
mod error;
mod failover;
mod first_boot;
mod hardware;
mod mark;
mod observed;
mod snapshot;
mod volume;
mod volume_mark;

pub use calls::*;
pub use error::*;
pub use failover::*;
pub use first_boot::*;
pub use hardware::*;
pub use mark::*;
pub use observed::*;
pub use snapshot::*;
pub use volume::*;
pub use volume_mark::*;
