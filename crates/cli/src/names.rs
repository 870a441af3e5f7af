//! Names for objects, and the name that someone may have meant.

use std::collections::HashSet;

const LIMIT: usize = 58;

/// Hands out unique names.
#[derive(Default)]
pub struct Namer(HashSet<String>);

impl Namer {
    pub fn avoiding(taken: impl IntoIterator<Item = String>) -> Self {
        Self(taken.into_iter().collect())
    }

    /// An object's name as close to `text` as Kubernetes allows.
    pub fn name(&mut self, text: &str) -> String {
        let lower = text.to_ascii_lowercase();
        let words: Vec<_> = lower
            .split(|it: char| !it.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty())
            .collect();
        let whole = if words.is_empty() { "unnamed".into() } else { words.join("-") };
        let stem = whole[..whole.len().min(LIMIT)].trim_end_matches('-');
        let mut names =
            std::iter::once(stem.into()).chain((2..).map(|number| format!("{stem}-{number}")));
        names.find(|name: &String| self.0.insert(name.clone())).unwrap_or_default()
    }
}

/// `; did you mean NAME?`, if one of `known` is close.
pub fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let typed = typed.to_lowercase();
    let scored =
        known.into_iter().map(|name| (strsim::jaro_winkler(&typed, &name.to_lowercase()), name));
    let best = scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, name)| format!("; did you mean {name}?")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_gives_a_name_of_its_own() {
        let mut namer = Namer::avoiding(["db".to_owned()]);
        let names = ["DB", "db", "Web Server (old)", "数据库", &"a-".repeat(99)]
            .map(|text| namer.name(text));
        assert_eq!(names[..4], ["db-2", "db-3", "web-server-old", "unnamed"]);
        assert!(names[4].len() <= LIMIT && names[4].ends_with('a'));
    }
}
