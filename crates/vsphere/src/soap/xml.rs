//! A SOAP value, as it is read or to be written. Pure.

use std::fmt::{self, Display};
use std::str::FromStr;

use roxmltree::Node;

const SCHEMA_INSTANCE: &str = "http://www.w3.org/2001/XMLSchema-instance";

/// A managed object reference.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ref {
    pub kind: String,
    pub id: String,
}

impl Ref {
    pub fn new(kind: &str, id: &str) -> Self {
        Self { kind: kind.into(), id: id.into() }
    }
}

/// It has no `Debug`, since it may hold a password or user data.
#[derive(Clone, Default, PartialEq)]
pub struct Xml {
    name: String,
    /// Its `xsi:type`.
    pub kind: String,
    /// The attribute `type`, of a reference.
    target_kind: String,
    pub text: String,
    pub children: Vec<Xml>,
}

pub fn el(name: &str) -> Xml {
    Xml { name: name.into(), ..Xml::default() }
}

impl Xml {
    pub fn parse(text: &str) -> Option<Self> {
        let read =
            |text| Some(Self::from_node(banlieue_provider::xml::parse(text).ok()?.root_element()));
        read(text).or_else(|| Self::parse_again(text))
    }

    /// vCenter passes on what a guest has put in its VM's settings, even if XML forbids the character.
    fn parse_again(text: &str) -> Option<Self> {
        let is_allowed =
            |it: char| matches!(it, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..);
        let mut parts = text.split("&#");
        let mut allowed = parts.next()?.to_owned();
        for (number, rest) in parts.map(|part| part.split_once(';').unwrap_or(("", part))) {
            let code =
                number.strip_prefix('x').map_or(number.parse(), |it| u32::from_str_radix(it, 16));
            match code.ok().and_then(char::from_u32).filter(|it| is_allowed(*it)) {
                Some(_) => allowed.extend(["&#", number, ";", rest]),
                None => allowed.extend(["\u{fffd}", rest]),
            }
        }
        let allowed = allowed.replace(|it| !is_allowed(it), "\u{fffd}");
        Some(Self::from_node(banlieue_provider::xml::parse(&allowed).ok()?.root_element()))
    }

    fn from_node(node: Node<'_, '_>) -> Self {
        let attribute = |namespace| {
            let found =
                node.attributes().find(|it| it.name() == "type" && it.namespace() == namespace);
            found.map_or("", |it| it.value()).trim_start_matches("vim25:").to_owned()
        };
        let children: Vec<_> =
            node.children().filter(Node::is_element).map(Self::from_node).collect();
        Self {
            name: node.tag_name().name().into(),
            kind: attribute(Some(SCHEMA_INSTANCE)),
            target_kind: attribute(None),
            text: node.text().filter(|_| children.is_empty()).unwrap_or_default().into(),
            children,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    pub fn typed(self, kind: &str) -> Self {
        Self { kind: kind.into(), ..self }
    }

    pub fn valued(self, value: impl Display) -> Self {
        Self { text: value.to_string(), ..self }
    }

    pub fn and(mut self, children: impl IntoIterator<Item = Xml>) -> Self {
        self.children.extend(children);
        self
    }

    pub fn child(self, child: Xml) -> Self {
        self.and([child])
    }

    pub fn with(self, name: &str, value: impl Display) -> Self {
        self.child(el(name).valued(value))
    }

    /// A field for each value: none, one or many.
    pub fn with_each(self, name: &str, values: impl IntoIterator<Item = impl Display>) -> Self {
        values.into_iter().fold(self, |parent, value| parent.with(name, value))
    }

    pub fn to(self, name: &str, target: &Ref) -> Self {
        self.child(el(name).pointing_to(target))
    }

    pub fn pointing_to(self, target: &Ref) -> Self {
        Self { target_kind: target.kind.clone(), ..self.valued(&target.id) }
    }

    /// Changes a field, if it is there.
    pub fn set(&mut self, name: &str, value: impl Display) {
        self.children
            .iter_mut()
            .filter(|child| child.name == name)
            .for_each(|child| child.text = value.to_string());
    }

    /// With `child` in the place of the one of its name.
    pub fn replacing(mut self, child: Xml) -> Self {
        self.children
            .iter_mut()
            .filter(|old| old.name == child.name)
            .for_each(|old| old.clone_from(&child));
        self
    }

    /// Adds `child` behind the last of the `earlier` fields, since the order of fields matters.
    pub fn insert(&mut self, child: Xml, earlier: &[&str]) {
        let last = self.children.iter().rposition(|old| earlier.contains(&old.name()));
        self.children.insert(last.map_or(0, |last| last + 1), child);
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Xml> {
        self.children.iter().filter(move |child| child.name == name)
    }

    /// Follows field names that are joined by dots.
    pub fn at(&self, path: &str) -> Option<&Xml> {
        path.split('.')
            .try_fold(self, |parent, name| parent.children.iter().find(|child| child.name == name))
    }

    pub fn text_at(&self, path: &str) -> &str {
        self.at(path).map_or("", |found| &found.text)
    }

    pub fn parsed<T: FromStr>(&self, path: &str) -> Option<T> {
        self.text_at(path).parse().ok()
    }

    pub fn reference(&self) -> Ref {
        Ref::new(&self.target_kind, &self.text)
    }
}

impl Display for Xml {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let escape = |text: &str| {
            text.replace('&', "&amp;")
                .replace('<', "&lt;")
                .replace('>', "&gt;")
                .replace('"', "&quot;")
                .replace('\r', "&#13;")
        };
        write!(formatter, "<{}", self.name)?;
        for (attribute, value) in [("xsi:type", &self.kind), ("type", &self.target_kind)] {
            if !value.is_empty() {
                write!(formatter, " {attribute}=\"{}\"", escape(value))?;
            }
        }
        write!(formatter, ">{}", escape(&self.text))?;
        self.children.iter().try_for_each(|child| child.fmt(formatter))?;
        write!(formatter, "</{}>", self.name)
    }
}

/// As the inventory spells a name.
pub fn escape_name(name: &str) -> String {
    name.replace('%', "%25").replace('/', "%2f").replace('\\', "%5c")
}

pub fn unescape_name(name: &str) -> String {
    let escapes = [("%2f", "/"), ("%2F", "/"), ("%5c", "\\"), ("%5C", "\\"), ("%25", "%")];
    escapes.iter().fold(name.into(), |name, (escape, plain)| name.replace(escape, plain))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_and_a_type_is_found_under_any_prefix() {
        let hostile = "</a><b c=\"d\">&amp;\r\n";
        assert_eq!(
            Xml::parse(&el("a").with("b", hostile).to_string()).unwrap().text_at("b"),
            hostile
        );
        let value = Xml::parse(&format!(
            r#"<v xmlns:q="{SCHEMA_INSTANCE}" q:type="T" type="Folder">f</v>"#
        ))
        .unwrap();
        assert_eq!((&*value.kind, value.reference()), ("T", Ref::new("Folder", "f")));
    }

    #[test]
    fn a_damaged_reply_is_refused_or_read_to_its_own_size() {
        let disk = r#"<d xsi:type="VirtualDisk"><key>2000</key><capacityInKB>1024</capacityInKB><backing><fileName>[a] b/c.vmdk</fileName></backing></d>"#;
        let fault = r#"<faultstring>no &amp; no</faultstring><detail><F xsi:type="NoPermission"><object type="Folder">f</object></F></detail>"#;
        let samples =
            [disk, fault].map(|inside| format!(r#"<r xmlns:xsi="{SCHEMA_INSTANCE}">{inside}</r>"#));
        let mut read = 0;
        for text in banlieue_lab::fuzz::mutant_texts(&samples) {
            let Some(reply) = Xml::parse(&text) else { continue };
            assert!(reply.to_string().len() <= 6 * text.len());
            drop(crate::soap::fault::from_reply(&reply));
            for disk in crate::devices::Devices(&reply.children).disks() {
                assert!(
                    disk.base_file().contains(disk.datastore())
                        && (disk.bytes() % 1024 == 0 || disk.bytes() == u64::MAX)
                );
            }
            read += 1;
        }
        assert!(read > 500, "{read}");
    }

    #[test]
    fn names_are_unescaped_once() {
        for name in ["10.0.0.0/24", "50%", "a\\b", "%2f"] {
            assert_eq!(unescape_name(&escape_name(name)), name);
        }
    }

    #[test]
    fn a_forbidden_character_or_a_long_chain_of_deltas_does_not_spoil_a_reply() {
        let read = Xml::parse("<a><b>\u{1}&#x1b;&#55296;&#x41;&#60;</b></a>").unwrap();
        assert_eq!(read.text_at("b"), "\u{fffd}\u{fffd}\u{fffd}A<");
        let chain = Xml::parse(&("<parent>".repeat(270) + &"</parent>".repeat(270))).unwrap();
        assert!(chain.clone() == chain);
    }
}
