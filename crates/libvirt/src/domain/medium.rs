//! How a drive's XML points at a volume. Pure.

use crate::xml::{Element, element};

#[derive(Clone)]
pub struct Medium {
    pub path: String,
    /// Such as `qcow2`.
    pub format: String,
    pub kind: MediumKind,
}

/// A drive names its volume by its path and not by its pool, because AppArmor profiles are made
/// only for paths.
#[derive(Clone, PartialEq)]
pub enum MediumKind {
    File,
    Block,
    /// With the elements for the monitors and the login.
    Ceph(String),
}

impl Medium {
    pub fn file(path: &str, format: &str) -> Self {
        Self { path: path.into(), format: format.into(), kind: MediumKind::File }
    }

    pub fn disk_type(&self) -> &'static str {
        match self.kind {
            MediumKind::File => "file",
            MediumKind::Block => "block",
            MediumKind::Ceph(_) => "network",
        }
    }

    pub fn source(&self) -> Element {
        let source = element("source");
        match &self.kind {
            MediumKind::File => source.with("file", &self.path),
            MediumKind::Block => source.with("dev", &self.path),
            MediumKind::Ceph(access) => {
                source.with("protocol", "rbd").with("name", &self.path).markup(access)
            }
        }
    }

    pub fn driver(&self) -> Element {
        element("driver").with("name", "qemu").with("type", &self.format)
    }

    /// As the target of a copy.
    pub fn disk(&self) -> Element {
        element("disk").with("type", self.disk_type()).child(self.driver()).child(self.source())
    }
}
