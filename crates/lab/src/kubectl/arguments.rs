//! The words that follow a kubectl command's verb.

use anyhow::{Context, Result, ensure};

/// Flags must be written as `--name` or `--name=value`.
pub struct Arguments<'a> {
    /// `KIND/NAME...`, `KIND NAME...` or `KIND,KIND`.
    pub resources: Vec<&'a str>,
    /// `KEY=VALUE` sets a label or an annotation, and `KEY-` removes one.
    pub edits: Vec<(&'a str, Option<&'a str>)>,
    flags: Vec<(&'a str, &'a str)>,
}

impl<'a> Arguments<'a> {
    /// Fails on a flag that is not among the `known`, so that no flag is ever ignored.
    pub fn parse(words: &'a str, known: &[&str]) -> Result<Self> {
        let mut parsed = Self { resources: Vec::new(), edits: Vec::new(), flags: Vec::new() };
        for word in words.split_whitespace() {
            if word.starts_with('-') {
                let (name, value) = word.split_once('=').unwrap_or((word, ""));
                ensure!(known.contains(&name), "only the kubectl program has the flag {name}");
                parsed.flags.push((name, value));
            } else if let Some((key, value)) = word.split_once('=') {
                parsed.edits.push((key, Some(value)));
            } else if let Some(key) = word.strip_suffix('-') {
                parsed.edits.push((key, None));
            } else {
                parsed.resources.push(word);
            }
        }
        Ok(parsed)
    }

    pub fn flag(&self, name: &str) -> Option<&'a str> {
        self.flags.iter().find(|flag| flag.0 == name).map(|flag| flag.1)
    }

    /// Each kind, with the name of one object or with none for all of them.
    pub fn targets(&self) -> Result<Vec<(&'a str, Option<&'a str>)>> {
        let (first, names) = self.resources.split_first().context("no resource is named")?;
        if first.contains('/') {
            let split =
                |word: &&'a str| word.split_once('/').map(|(kind, name)| (kind, Some(name)));
            return self.resources.iter().map(split).collect::<Option<_>>().context("no kind");
        }
        Ok(match names {
            [] => first.split(',').map(|kind| (kind, None)).collect(),
            _ => names.iter().map(|name| (*first, Some(*name))).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_name_objects_is_read_and_an_unknown_flag_is_refused() {
        let targets = |words| Arguments::parse(words, &["--all"]).unwrap().targets().unwrap();
        assert_eq!(targets("vm/a vmi/b"), [("vm", Some("a")), ("vmi", Some("b"))]);
        assert_eq!(targets("vm a b"), [("vm", Some("a")), ("vm", Some("b"))]);
        assert_eq!(targets("vm,vmi --all"), [("vm", None), ("vmi", None)]);
        let edits = Arguments::parse("vm/a x.io/k=v=w x.io/old-", &[]).unwrap().edits;
        assert_eq!(edits, [("x.io/k", Some("v=w")), ("x.io/old", None)]);
        assert!(Arguments::parse("vm/a --as=edit", &["--all"]).is_err());
    }
}
