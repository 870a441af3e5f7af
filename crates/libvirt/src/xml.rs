//! Writing XML so that text stays text, and reading it by path.

use std::fmt::{self, Display, Write};

use banlieue_provider::failure;
use roxmltree::{Document, Node};

use crate::Result;

/// Names are constants. Every value is escaped.
pub struct Element {
    name: &'static str,
    attributes: String,
    content: String,
}

pub fn element(name: &'static str) -> Element {
    Element { name, attributes: String::new(), content: String::new() }
}

impl Element {
    pub fn with(mut self, attribute: &'static str, value: impl Display) -> Self {
        let _ = write!(self.attributes, r#" {attribute}="{}""#, escape(value));
        self
    }

    pub fn with_any(self, attribute: &'static str, value: Option<impl Display>) -> Self {
        value.into_iter().fold(self, |element, value| element.with(attribute, value))
    }

    pub fn text(mut self, text: impl Display) -> Self {
        self.content += &escape(text);
        self
    }

    /// For XML that libvirt itself has written.
    pub fn markup(mut self, xml: &str) -> Self {
        self.content += xml;
        self
    }

    pub fn child(self, child: Element) -> Self {
        self.children([child])
    }

    pub fn children(mut self, children: impl IntoIterator<Item = Element>) -> Self {
        self.content.extend(children.into_iter().map(|child| child.to_string()));
        self
    }
}

impl Display for Element {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, attributes, content } = self;
        write!(formatter, "<{name}{attributes}>{content}</{name}>")
    }
}

pub fn escape(text: impl Display) -> String {
    text.to_string().chars().fold(String::new(), |mut escaped, character| {
        if character.is_control() || "<>&\"'".contains(character) {
            let _ = write!(escaped, "&#{};", u32::from(character));
        } else {
            escaped.push(character);
        }
        escaped
    })
}

pub fn parse(xml: &str) -> Result<Document<'_>> {
    banlieue_provider::xml::parse(xml)
        .map_err(|error| failure!(Invalid, "libvirt sent XML that cannot be read: {error}"))
}

/// Paths are element names joined by `/`, and may end in `@attribute`.
pub trait Query<'a>: Sized {
    fn all(self, path: &str) -> Vec<Self>;
    fn get(self, path: &str) -> Option<&'a str>;
}

impl<'a> Query<'a> for Node<'a, '_> {
    fn all(self, path: &str) -> Vec<Self> {
        path.split('/').filter(|name| !name.is_empty()).fold(vec![self], |nodes, name| {
            nodes.iter().flat_map(Node::children).filter(|child| child.has_tag_name(name)).collect()
        })
    }

    fn get(self, path: &str) -> Option<&'a str> {
        match path.split_once('@') {
            Some((path, attribute)) => self.all(path).first()?.attribute(attribute),
            None => self.all(path).first()?.text(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_in_a_value_comes_back_as_text() {
        let value = "\"/><disk type='block'>&amp;\n]]>é";
        let xml = element("a").child(element("b").with("c", value).text(value)).to_string();
        let document = parse(&xml).unwrap();
        let root = document.root_element();
        assert_eq!(
            (root.get("b@c"), root.get("b"), root.descendants().count()),
            (Some(value), Some(value), 3)
        );
    }
}
