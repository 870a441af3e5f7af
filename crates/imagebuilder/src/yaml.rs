//! YAML as a tree whose scalars stay as they were written. Reading them as values would turn the
//! file mode `0644` into another number.

use std::collections::HashMap;
use std::fmt::Write;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

const DEEPEST: usize = 64;
/// Of what aliases repeat, in bytes.
const LONGEST_EXPANSION: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    Null,
    /// As it is to be written.
    Scalar(String),
    List(Vec<Node>),
    /// In order, by the text of each key and its written form.
    Map(Vec<(Key, Node)>),
}

#[derive(Clone, Debug)]
pub struct Key {
    pub text: String,
    written: String,
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

/// The errors quote nothing, since the text is a Secret's.
pub fn parse(text: &str) -> Result<Node, String> {
    let mut events = Vec::new();
    for event in Parser::new_from_str(text.trim_start_matches('\u{feff}')) {
        events.push(
            event.map_err(|error| format!("is not YAML at line {}", error.marker().line()))?.0,
        );
    }
    events.retain(|event| {
        use Event::*;
        matches!(
            event,
            Alias(..)
                | Scalar(..)
                | SequenceStart(..)
                | SequenceEnd
                | MappingStart(..)
                | MappingEnd
        )
    });
    let mut reader = Reader { events: events.into_iter(), anchors: HashMap::new(), expanded: 0 };
    let root = reader.node(0)?.unwrap_or(Node::Null);
    while let Some(further) = reader.node(0)? {
        if further != Node::Null {
            return Err("has more than one document".into());
        }
    }
    Ok(root)
}

struct Reader<'a> {
    events: std::vec::IntoIter<Event<'a>>,
    anchors: HashMap<usize, Node>,
    expanded: usize,
}

impl Reader<'_> {
    /// `None` at the end of a list or a map.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, &'static str> {
        if depth > DEEPEST {
            return Err("is nested too deeply");
        }
        let (node, anchor) = match self.events.next() {
            Some(Event::Alias(anchor)) => {
                let node = self.anchors.get(&anchor).ok_or("has an alias within its own anchor")?;
                self.expanded += node.to_yaml().len();
                return if self.expanded > LONGEST_EXPANSION {
                    Err("repeats too much through aliases")
                } else {
                    Ok(Some(node.clone()))
                };
            }
            Some(Event::Scalar(text, style, anchor, tag)) => {
                let is_plain = style == ScalarStyle::Plain && !text.contains('\n');
                let node = match tag {
                    None if is_plain && ["", "~", "null"].contains(&&*text) => Node::Null,
                    None if is_plain => Node::Scalar(text.into()),
                    None => Node::Scalar(quoted(&text)),
                    Some(tag) => Node::Scalar(format!("!<{tag}> {}", quoted(&text))),
                };
                (node, anchor)
            }
            Some(Event::SequenceStart(_, anchor, _)) => (Node::List(self.children(depth)?), anchor),
            Some(Event::MappingStart(_, anchor, _)) => {
                let mut children = self.children(depth)?.into_iter();
                let mut entries = Vec::new();
                while let (Some(key), Some(value)) = (children.next(), children.next()) {
                    let Node::Scalar(written) = key else {
                        return Err("has a key that is not text");
                    };
                    entries.push((Key { text: written.trim_matches('"').into(), written }, value));
                }
                (Node::Map(entries), anchor)
            }
            _ => return Ok(None),
        };
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        Ok(Some(node))
    }

    fn children(&mut self, depth: usize) -> Result<Vec<Node>, &'static str> {
        std::iter::from_fn(|| self.node(depth + 1).transpose()).collect()
    }
}

fn quoted(text: &str) -> String {
    let escaped = text.chars().map(|letter| match letter {
        '"' | '\\' => format!("\\{letter}"),
        '\n' => "\\n".into(),
        _ if letter.is_control() || "\u{2028}\u{2029}\u{feff}".contains(letter) => {
            format!("\\u{:04x}", u32::from(letter))
        }
        _ => letter.into(),
    });
    format!("\"{}\"", escaped.collect::<String>())
}

impl Node {
    /// A list or a map begins with a line break.
    pub fn to_yaml(&self) -> String {
        let mut text = String::new();
        self.write(&mut text, 0);
        text + "\n"
    }

    fn write(&self, text: &mut String, indent: usize) {
        let mut entry = |start: std::fmt::Arguments<'_>, value: &Node| {
            let _ = write!(text, "\n{:indent$}{start}", "");
            value.write(text, indent + 2);
        };
        match self {
            Self::List(items) if !items.is_empty() => {
                items.iter().for_each(|item| entry(format_args!("-"), item))
            }
            Self::Map(entries) if !entries.is_empty() => entries
                .iter()
                .for_each(|(key, value)| entry(format_args!("{}:", key.written), value)),
            Self::List(_) => text.push_str(" []"),
            Self::Map(_) => text.push_str(" {}"),
            Self::Null => text.push_str(" null"),
            Self::Scalar(written) => text.extend([" ", written]),
        }
    }
}
