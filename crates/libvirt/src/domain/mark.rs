//! Our element in a domain's metadata. It is a stored format.

use banlieue_api::identity::Identity;
use banlieue_provider::Mark;
use roxmltree::Node;

use crate::xml::{Element, Query, element};

pub const PREFIX: &str = "banlieue";
pub const NAMESPACE: &str = "https://banlieue.io/xmlns/machine/1";

/// For a domain's XML.
pub fn qualified(mark: &Mark) -> Element {
    fill(element("banlieue:machine").with("xmlns:banlieue", NAMESPACE), mark)
}

/// For the call that sets metadata, which adds the namespace itself.
pub fn bare(mark: &Mark) -> Element {
    fill(element("machine"), mark)
}

fn fill(element: Element, mark: &Mark) -> Element {
    element
        .with("namespace", &mark.identity.namespace)
        .with("name", &mark.identity.name)
        .with("id", &mark.identity.id)
        .with("uuid", &mark.hardware_uuid)
        .with("finished", mark.finished)
        .with("origin", &mark.origin)
}

pub fn read(domain: Node<'_, '_>) -> Option<Mark> {
    let node = domain
        .all("metadata/machine")
        .into_iter()
        .find(|node| node.tag_name().namespace() == Some(NAMESPACE))?;
    let text = |name| node.attribute(name).map(String::from);
    Some(Mark {
        identity: Identity { namespace: text("namespace")?, name: text("name")?, id: text("id")? },
        hardware_uuid: text("uuid")?,
        // Only a plain "false" lets a VM be made anew.
        finished: node.attribute("finished") != Some("false"),
        origin: text("origin").unwrap_or_default(),
    })
}
