//! A field cannot join a spec without a test that sets it.

use std::collections::BTreeSet;

use anyhow::Result;
use banlieue_lab::process::shell;
use serde_json::Value;

/// Kubernetes' own types, which are copied whole, and what only the controller writes.
const SKIPPED: [&str; 9] = [
    "pinned",
    "additionalRules",
    "resources",
    "tolerations",
    "moveTo",
    "apartFrom",
    "digests",
    "migration",
    "migrated",
];

fn names(schema: &Value) -> Vec<&String> {
    let fields = schema.get("items").unwrap_or(schema)["properties"].as_object();
    let below = |(name, field)| match SKIPPED.contains(&String::as_str(name)) {
        true => Vec::new(),
        false => [vec![name], names(field)].concat(),
    };
    fields.into_iter().flatten().flat_map(below).collect()
}

#[test]
fn some_test_sets_each_field_of_each_spec() -> Result<()> {
    let words = shell(&format!(
        r#"cd '{}/../..'
        {{ find tests -name '*.rs' -exec cat {{}} +
           find crates -name '*.rs' ! -path 'crates/lab/*' -exec sed -s '1,/^#\[cfg(test)\]/d' {{}} +
           find crates -path '*tests*.rs' ! -path 'crates/lab/*' -exec cat {{}} +
        }} | grep -oE '"[a-zA-Z0-9]+": |\["[a-zA-Z0-9]+"\]' | tr -d '": []' | sort -u"#,
        env!("CARGO_MANIFEST_DIR")
    ))?;
    let words = BTreeSet::from_iter(words.lines());
    let crds = banlieue_api::crd::all();
    let fields = BTreeSet::from_iter(crds.iter().flat_map(|crd| {
        names(&crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"])
    }));
    assert!(fields.len() > 200);
    let untried = Vec::from_iter(fields.iter().filter(|name| !words.contains(name.as_str())));
    assert!(untried.is_empty(), "show in a test what these do on each backend: {untried:?}");
    Ok(())
}
