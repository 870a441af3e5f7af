//! Parses YAML or JSON into objects, with the line number of each field.

use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{Spanned, UserMessageFormatter};

use super::{Finding, Lines, Manifest};

const DEPTH_LIMIT: usize = 64;
const DOCUMENT_LIMIT: usize = 20_000;
const NODE_LIMIT: usize = 1_000_000;

enum Node {
    Scalar(Value),
    List(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Node)>),
}

struct NodeVisitor;

macro_rules! scalars {
    ($($method:ident: $kind:ty),+) => {$(
        fn $method<E>(self, value: $kind) -> Result<Node, E> {
            Ok(Node::Scalar(value.into()))
        }
    )+};
}

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a value that JSON can hold")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Node::Map)
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

impl Node {
    fn into_value(self, line: u64) -> (Value, Lines) {
        let mut lines = Lines { line, ..Lines::default() };
        let mut convert = |step: String, node: Node, line| {
            let (value, within) = node.into_value(line);
            lines.within.insert(step, within);
            value
        };
        let value = match self {
            Self::Scalar(value) => value,
            Self::List(items) => {
                Value::from_iter(items.into_iter().enumerate().map(|(index, item)| {
                    convert(format!("[{index}]"), item.value, item.referenced.line())
                }))
            }
            Self::Map(entries) => Value::from_iter(entries.into_iter().map(|(key, node)| {
                (key.value.clone(), convert(key.value, node, key.referenced.line()))
            })),
        };
        (value, lines)
    }

    /// The objects in a `kind: List`.
    fn take_items(&mut self) -> Option<Vec<Spanned<Node>>> {
        let Self::Map(entries) = self else { return None };
        let names_a_list = |node: &Node| matches!(node, Self::Scalar(Value::String(kind)) if kind.ends_with("List"));
        entries.iter().find(|(key, node)| key.value == "kind" && names_a_list(node))?;
        entries.iter_mut().find_map(|(key, node)| match node {
            Self::List(items) if key.value == "items" => Some(std::mem::take(items)),
            _ => None,
        })
    }
}

pub fn parse(file: &str, bytes: &[u8]) -> Result<Vec<Manifest>, Finding> {
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    if let Some(at) =
        text.find(|it| it == '\0' || (is_damaged && it == char::REPLACEMENT_CHARACTER))
    {
        let line = text[..at].matches('\n').count() as u64 + 1;
        return Err(Finding::of_file(
            file,
            line,
            "this is not UTF-8, nor UTF-16 with a byte-order mark; save it as UTF-8".into(),
        ));
    }
    let mut manifests = Vec::new();
    let mut lines_before = 0;
    for part in parts(&text) {
        let moved = |finding: Finding| Finding { line: finding.line + lines_before, ..finding };
        let read = parse_yaml(file, part).map_err(moved)?;
        manifests.extend(read.into_iter().map(|manifest| Manifest { lines_before, ..manifest }));
        lines_before += part.matches('\n').count() as u64;
    }
    Ok(manifests)
}

/// kubectl also reads JSON objects that follow each other, as jq prints them, and that is not YAML.
fn parts(text: &str) -> Vec<&str> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let mut parts = Vec::new();
    let mut start = 0;
    while let Some(value) = values.next() {
        let part = &text[start..values.byte_offset()];
        if value.is_err() || !part.ends_with('}') || parts.len() == DOCUMENT_LIMIT {
            return vec![text];
        }
        parts.push(part);
        start = values.byte_offset();
    }
    parts
}

fn parse_yaml(file: &str, text: &str) -> Result<Vec<Manifest>, Finding> {
    // kubectl reads YAML 1.1, where 0644 is octal.
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: DEPTH_LIMIT,
            max_documents: DOCUMENT_LIMIT,
            max_nodes: NODE_LIMIT,
            max_events: 2 * NODE_LIMIT,
            enforce_alias_anchor_ratio: false,
        },
        legacy_octal_numbers: true,
        with_snippet: false,
    };
    let mut documents: Vec<Spanned<Node>> = serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let message = match error {
            serde_saphyr::Error::Budget { .. } => format!(
                "this nests deeper than {DEPTH_LIMIT}, or has more than {DOCUMENT_LIMIT} documents or {NODE_LIMIT} values; split it"
            ),
            _ => format!("this is not valid YAML: {}", error.render_with_formatter(&UserMessageFormatter)),
        };
        Finding::of_file(file, error.location().map_or(1, |at| at.line()), message)
    })?;
    let mut manifests = Vec::new();
    documents.reverse();
    while let Some(mut document) = documents.pop() {
        if let Some(items) = document.value.take_items() {
            documents.extend(items.into_iter().rev());
            continue;
        }
        let (object, lines) = document.value.into_value(document.referenced.line());
        if !object.is_null() {
            manifests.push(Manifest { file: file.into(), object, lines, lines_before: 0 });
        }
    }
    Ok(manifests)
}
