//! The kinds of `infrastructure.banlieue.io`, shaped to the Cluster API v1beta2 contract.

pub mod libvirt;
pub mod machine;
pub mod vsphere;
pub mod vsphere_cluster;
