//! Our elements in a domain's metadata. They are stored formats.

use banlieue_api::identity::Identity;
use banlieue_provider::Mark;
use roxmltree::Node;

use super::{disk_of, file_name};
use crate::xml::{Element, Query, element};

pub const PREFIX: &str = "banlieue";
pub const NAMESPACE: &str = "https://banlieue.io/xmlns/machine/1";
pub const TAGS_PREFIX: &str = "banlieue-tags";
pub const TAGS_NAMESPACE: &str = "https://banlieue.io/xmlns/tags/1";

#[derive(Clone, Debug)]
pub struct DomainMark {
    pub common: Mark,
    pub adopted: Vec<AdoptedFile>,
    /// The source and the name of each of the spec's disks that was adopted and is never changed,
    /// such as a block device.
    pub unmanaged: Vec<(String, String)>,
    /// Set before the files are deleted, once they have been seen.
    pub is_being_deleted: bool,
    /// Set during a deletion, so that the log is reported as a leftover before the domain goes.
    pub has_stuck_log: bool,
    /// Set before anything of a migration is created on another host, until all of that is gone.
    pub migration: Option<MigrationRecord>,
    /// Set, with autostart off, before the definition is first saved for other hosts.
    pub failover: Option<FailoverRecord>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FailoverRecord {
    /// Where the definition is saved.
    pub directory: String,
    /// Tells this definition from one that the VM had on this host earlier, or has later.
    pub id: String,
}

/// A file that was adopted with the domain.
#[derive(Clone, Debug, PartialEq)]
pub struct AdoptedFile {
    pub path: String,
    /// Its name, if it is a disk.
    pub disk: Option<String>,
    pub serial: Option<String>,
}

#[derive(Clone, Debug)]
pub struct MigrationRecord {
    pub id: String,
    pub was_off: bool,
    /// Autostart is off during a migration, or a reboot of this host could start a second copy.
    pub autostarts: bool,
    /// Which copy counts, once both hosts have been seen to have the domain.
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Arrived,
    /// Both may have run, so only a person can choose.
    Diverged,
}

impl Outcome {
    fn as_str(self) -> &'static str {
        match self {
            Self::Arrived => "arrived",
            Self::Diverged => "diverged",
        }
    }
}

impl DomainMark {
    pub fn new(common: Mark) -> Self {
        Self {
            common,
            adopted: Vec::new(),
            unmanaged: Vec::new(),
            is_being_deleted: false,
            has_stuck_log: false,
            migration: None,
            failover: None,
        }
    }

    /// The disk that a path is the volume of, if it is one of this machine's.
    pub fn disk_at<'a>(&'a self, path: &'a str) -> Option<&'a str> {
        let adopted = self.adopted.iter().find(|file| file.path == path);
        adopted.map_or_else(|| disk_of(&self.common.identity, path), |file| file.disk.as_deref())
    }

    /// Whether the file has a name that we give to this machine's.
    pub fn has_made(&self, path: &str) -> bool {
        file_name(path).starts_with(&self.common.identity.file_prefix())
    }

    pub fn owns(&self, path: &str) -> bool {
        self.has_made(path) || self.adopted.iter().any(|file| file.path == path)
    }

    /// For a domain's XML.
    pub fn qualified(&self) -> Element {
        self.fill(
            element("banlieue:machine").with("xmlns:banlieue", NAMESPACE),
            ["banlieue:interface", "banlieue:file", "banlieue:unmanaged"],
        )
    }

    /// For the call that sets metadata, which adds the namespace itself.
    pub fn bare(&self) -> Element {
        self.fill(element("machine"), ["interface", "file", "unmanaged"])
    }

    fn fill(&self, machine: Element, [interface, file, other]: [&'static str; 3]) -> Element {
        let Self {
            common: mark,
            adopted,
            unmanaged,
            is_being_deleted,
            has_stuck_log,
            migration,
            failover,
        } = self;
        let interfaces = mark
            .mac_addresses
            .iter()
            .map(|(name, mac)| element(interface).with("name", name).with("mac", mac));
        let files = adopted.iter().map(|AdoptedFile { path, disk, serial }| {
            element(file)
                .with("path", path)
                .with_any("disk", disk.as_ref())
                .with_any("serial", serial.as_ref())
        });
        let others = unmanaged
            .iter()
            .map(|(source, disk)| element(other).with("source", source).with("disk", disk));
        let machine = machine
            .with("namespace", &mark.identity.namespace)
            .with("name", &mark.identity.name)
            .with("id", &mark.identity.id)
            .with("uuid", &mark.hardware_uuid)
            .with("finished", mark.finished)
            .with("origin", &mark.origin)
            .with("state", serde_json::json!(mark.state))
            .with_any("deleting", is_being_deleted.then_some(true))
            .with_any("stuckLog", has_stuck_log.then_some(true))
            .with_any("savedIn", failover.as_ref().map(|it| &it.directory))
            .with_any("savedAs", failover.as_ref().map(|it| &it.id))
            .children(interfaces.chain(files).chain(others));
        let Some(MigrationRecord { id, was_off, autostarts, outcome }) = migration else {
            return machine;
        };
        machine
            .with("move", id)
            .with("wasOff", was_off)
            .with("autostarts", autostarts)
            .with_any("verdict", outcome.map(Outcome::as_str))
    }

    pub fn node<'a, 'x>(domain: Node<'a, 'x>) -> Option<Node<'a, 'x>> {
        domain
            .all("metadata/machine")
            .into_iter()
            .find(|node| node.tag_name().namespace() == Some(NAMESPACE))
    }

    /// `None` also if any part of the mark cannot be read.
    pub fn read(domain: Node<'_, '_>) -> Option<Self> {
        let node = Self::node(domain)?;
        let text = |node: Node<'_, '_>, name: &str| node.attribute(name).map(String::from);
        let pairs = |name, [first, second]: [&'static str; 2]| {
            node.all(name).into_iter().map(move |it| Some((text(it, first)?, text(it, second)?)))
        };
        let files = node.all("file").into_iter().map(|it| {
            Some(AdoptedFile {
                path: text(it, "path")?,
                disk: text(it, "disk"),
                serial: text(it, "serial"),
            })
        });
        let common = Mark {
            identity: Identity {
                namespace: text(node, "namespace")?,
                name: text(node, "name")?,
                id: text(node, "id")?,
            },
            hardware_uuid: text(node, "uuid")?,
            // Only a plain "false" lets a VM be created again.
            finished: node.attribute("finished") != Some("false"),
            origin: text(node, "origin").unwrap_or_default(),
            mac_addresses: pairs("interface", ["name", "mac"]).collect::<Option<_>>()?,
            state: serde_json::from_str(node.attribute("state").unwrap_or("{}")).ok()?,
        };
        let migration = text(node, "move").map(|id| MigrationRecord {
            id,
            was_off: node.attribute("wasOff") == Some("true"),
            autostarts: node.attribute("autostarts") == Some("true"),
            outcome: node.attribute("verdict").map(|text| {
                if text == Outcome::Arrived.as_str() { Outcome::Arrived } else { Outcome::Diverged }
            }),
        });
        Some(Self {
            common,
            adopted: files.collect::<Option<_>>()?,
            unmanaged: pairs("unmanaged", ["source", "disk"]).collect::<Option<_>>()?,
            is_being_deleted: node.attribute("deleting") == Some("true"),
            migration,
            failover: text(node, "savedIn")
                .zip(text(node, "savedAs"))
                .map(|(directory, id)| FailoverRecord { directory, id }),
            has_stuck_log: node.attribute("stuckLog") == Some("true"),
        })
    }
}

pub fn read_tags(domain: Node<'_, '_>) -> Vec<String> {
    let ours = domain
        .all("metadata/tags")
        .into_iter()
        .filter(|node| node.tag_name().namespace() == Some(TAGS_NAMESPACE));
    ours.filter_map(|node| node.text()).flat_map(str::split_whitespace).map(String::from).collect()
}

#[cfg(test)]
impl DomainMark {
    pub fn example() -> Self {
        Self::new(Mark {
            identity: Identity::issue("team", "db"),
            hardware_uuid: "uuid".into(),
            finished: true,
            origin: String::new(),
            mac_addresses: Default::default(),
            state: Default::default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::Definition;

    fn definition(mark: &str) -> Definition {
        Definition::parse(&format!("<domain><metadata>{mark}</metadata></domain>")).unwrap()
    }

    #[test]
    fn a_mark_reads_back_whole_or_is_an_error() {
        let mut mark = DomainMark::example();
        mark.adopted.push(AdoptedFile { path: "/a".into(), disk: None, serial: Some("1".into()) });
        mark.unmanaged.push(("block device /dev/b".into(), "data".into()));
        let text = mark.qualified().to_string();
        let read = definition(&text).mark.unwrap();
        assert_eq!((read.adopted, read.unmanaged), (mark.adopted, mark.unmanaged));
        for (part, damaged) in [(" id=", " di="), (" path=", " htap="), ("{}", "{")] {
            assert!(definition(&text.replace(part, damaged)).checked_mark().is_err(), "{part}");
        }
        assert!(definition("").checked_mark().unwrap().is_none());
    }
}
