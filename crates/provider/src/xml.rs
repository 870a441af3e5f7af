//! Reads XML from a user or a backend. The parser recurses, so the depth is checked first. Pure.

use roxmltree::{Document, Error};

/// On vSphere, each of a disk's up to 255 deltas is within the one before.
const DEEPEST: usize = 300;

pub fn parse(text: &str) -> Result<Document<'_>, Error> {
    if is_too_deep(text) { Err(Error::NodesLimitReached) } else { Document::parse(text) }
}

fn is_too_deep(mut text: &str) -> bool {
    let mut depth = 0_usize;
    while let Some((_, rest)) = text.split_once('<').filter(|_| depth <= DEEPEST) {
        let ends = [("!--", "-->"), ("![CDATA[", "]]>"), ("?", "?>")];
        if let Some((inside, end)) =
            ends.iter().find_map(|(start, end)| Some((rest.strip_prefix(start)?, end)))
        {
            text = inside.split_once(end).map_or("", |(_, after)| after);
            continue;
        }
        let mut quote = None;
        let ends_tag = |character| {
            match quote {
                Some(open) if open == character => quote = None,
                None if character == '"' || character == '\'' => quote = Some(character),
                _ => {}
            }
            quote.is_none() && character == '>'
        };
        let (tag, after) = rest.split_once(ends_tag).unwrap_or((rest, ""));
        depth = if tag.starts_with('/') {
            depth.saturating_sub(1)
        } else {
            depth + usize::from(!tag.ends_with('/'))
        };
        text = after;
    }
    depth > DEEPEST
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deep_nesting_is_refused_however_it_is_hidden() {
        let openings = [
            "<a>",
            "<a b='/>'>",
            "<a><!--</a>-->",
            "<a><!--></a>-->",
            "<a><![CDATA[</a>]]>",
            "<a><?b </a>?>",
        ];
        for opening in openings {
            let nested = |depth| opening.repeat(depth) + "<b/>" + &"</a>".repeat(depth);
            assert!(parse(&nested(DEEPEST)).is_ok(), "{opening}");
            assert_eq!(parse(&nested(100_000)).err(), Some(Error::NodesLimitReached));
        }
    }
}
