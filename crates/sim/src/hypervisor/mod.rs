//! A hypervisor whose disks have content, and the backend that drives it.
//!
//! A site is one endpoint with one or more nodes, which share its storage. VMs migrate between the
//! nodes of a site, as on Proxmox, and between sites, as on libvirt.

mod backend;
mod describe;
mod disks;
mod edit;
mod failover;
mod kinds;
mod link;
mod migration;
mod site;
mod state;
mod storage;
mod store;

pub(crate) use self::backend::Sim;
pub use self::kinds::{SimCluster, SimMachine, SimMachineTemplate};
pub use self::link::Counts;
pub(crate) use self::link::Link;
pub use self::site::Site;
pub(crate) use self::state::Sites;
pub use self::state::{Disk, Domain, Drive, SiteState, Snapshot};
pub(crate) use self::store::Bucket;
