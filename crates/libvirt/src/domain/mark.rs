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
    /// The path of each file that was adopted with the domain, with its name if it is a disk.
    pub adopted: Vec<(String, Option<String>)>,
    /// Set before anything of a move is made on another host, until all of that is gone.
    pub departure: Option<Departure>,
}

#[derive(Clone, Debug)]
pub struct Departure {
    pub id: String,
    pub was_off: bool,
    /// Autostart is off during a move, or a reboot of this host could start a second copy.
    pub autostarts: bool,
    /// Which copy counts, once both hosts have been seen to have the domain.
    pub verdict: Option<Verdict>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Arrived,
    /// Both may have run, so only a person can choose.
    Diverged,
}

impl Verdict {
    fn as_str(self) -> &'static str {
        match self {
            Self::Arrived => "arrived",
            Self::Diverged => "diverged",
        }
    }
}

impl DomainMark {
    pub fn new(common: Mark) -> Self {
        Self { common, adopted: Vec::new(), departure: None }
    }

    /// The disk that a path is the volume of, if it is one of this machine's.
    pub fn disk_at<'a>(&'a self, path: &'a str) -> Option<&'a str> {
        let adopted = self.adopted.iter().find(|(own, _)| own == path);
        adopted.map_or_else(|| disk_of(&self.common.identity, path), |(_, name)| name.as_deref())
    }

    pub fn owns(&self, path: &str) -> bool {
        file_name(path).starts_with(&self.common.identity.file_prefix())
            || self.adopted.iter().any(|(own, _)| own == path)
    }

    /// For a domain's XML.
    pub fn qualified(&self) -> Element {
        self.fill(
            element("banlieue:machine").with("xmlns:banlieue", NAMESPACE),
            ["banlieue:interface", "banlieue:file"],
        )
    }

    /// For the call that sets metadata, which adds the namespace itself.
    pub fn bare(&self) -> Element {
        self.fill(element("machine"), ["interface", "file"])
    }

    fn fill(&self, machine: Element, [interface, file]: [&'static str; 2]) -> Element {
        let Self { common: mark, adopted, departure } = self;
        let interfaces = mark
            .mac_addresses
            .iter()
            .map(|(name, mac)| element(interface).with("name", name).with("mac", mac));
        let files = adopted
            .iter()
            .map(|(path, disk)| element(file).with("path", path).with_any("disk", disk.as_ref()));
        machine
            .with("namespace", &mark.identity.namespace)
            .with("name", &mark.identity.name)
            .with("id", &mark.identity.id)
            .with("uuid", &mark.hardware_uuid)
            .with("finished", mark.finished)
            .with("origin", &mark.origin)
            .with("state", serde_json::json!(mark.state))
            .with_any("move", departure.as_ref().map(|departure| &departure.id))
            .with_any("wasOff", departure.as_ref().map(|departure| departure.was_off))
            .with_any("autostarts", departure.as_ref().map(|departure| departure.autostarts))
            .with_any(
                "verdict",
                departure.as_ref().and_then(|departure| departure.verdict).map(Verdict::as_str),
            )
            .children(interfaces.chain(files))
    }

    pub fn node<'a, 'x>(domain: Node<'a, 'x>) -> Option<Node<'a, 'x>> {
        domain
            .all("metadata/machine")
            .into_iter()
            .find(|node| node.tag_name().namespace() == Some(NAMESPACE))
    }

    pub fn read(domain: Node<'_, '_>) -> Option<Self> {
        let node = Self::node(domain)?;
        let text = |node: Node<'_, '_>, name| node.attribute(name).map(String::from);
        let interfaces = node
            .all("interface")
            .into_iter()
            .filter_map(|it| Some((text(it, "name")?, text(it, "mac")?)));
        let files = node
            .all("file")
            .into_iter()
            .filter_map(|it| Some((text(it, "path")?, text(it, "disk"))));
        let common = Mark {
            identity: Identity {
                namespace: text(node, "namespace")?,
                name: text(node, "name")?,
                id: text(node, "id")?,
            },
            hardware_uuid: text(node, "uuid")?,
            // Only a plain "false" lets a VM be made anew.
            finished: node.attribute("finished") != Some("false"),
            origin: text(node, "origin").unwrap_or_default(),
            mac_addresses: interfaces.collect(),
            state: serde_json::from_str(node.attribute("state").unwrap_or("{}")).ok()?,
        };
        let departure = text(node, "move").map(|id| Departure {
            id,
            was_off: node.attribute("wasOff") == Some("true"),
            autostarts: node.attribute("autostarts") == Some("true"),
            verdict: node.attribute("verdict").map(|text| {
                if text == Verdict::Arrived.as_str() { Verdict::Arrived } else { Verdict::Diverged }
            }),
        });
        Some(Self { common, adopted: files.collect(), departure })
    }
}

pub fn read_tags(domain: Node<'_, '_>) -> Vec<String> {
    let ours = domain
        .all("metadata/tags")
        .into_iter()
        .filter(|node| node.tag_name().namespace() == Some(TAGS_NAMESPACE));
    ours.filter_map(|node| node.text()).flat_map(str::split_whitespace).map(String::from).collect()
}
