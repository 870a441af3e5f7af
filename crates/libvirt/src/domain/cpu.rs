//! A CPU model's name, and the element `cpu` that stands for it. Pure.

use roxmltree::Node;

use super::amend::amend;
use crate::Result;
use crate::xml::{Element, Query, element};

/// The levels of x86-64, which libvirt has no models for. Each adds its features to the one before.
const LEVELS: [(&str, &[&str]); 4] = [
    ("x86-64-v2", &["popcnt", "pni", "sse4.1", "sse4.2", "ssse3", "cx16", "lahf_lm"]),
    ("x86-64-v2-AES", &["aes"]),
    ("x86-64-v3", &["avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"]),
    ("x86-64-v4", &["avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"]),
];
/// Every x86 host can run it, once AMD's `svm` is taken out.
pub const PORTABLE: &str = "qemu64";

/// The name that [`model_of`] gives for a model. An emulated guest cannot have the host's own CPU.
pub fn canonical(model: &str, is_accelerated: bool) -> &str {
    match model {
        "host" | "host-passthrough" if is_accelerated => "host",
        "host" | "host-passthrough" | "maximum" => "max",
        other => other,
    }
}

fn level_features(count: usize) -> impl Iterator<Item = &'static str> {
    LEVELS[..count].iter().flat_map(|(_, features)| *features).copied()
}

/// Each of `features` is `+NAME` or `-NAME`.
pub fn cpu(model: &str, features: &[String], is_accelerated: bool) -> Element {
    let model = canonical(model, is_accelerated);
    let level = LEVELS.iter().position(|(name, _)| *name == model);
    let name = level.map_or(model, |_| PORTABLE);
    let mut policies =
        std::collections::BTreeMap::from_iter((name == PORTABLE).then_some(("svm", "disable")));
    policies.extend(level_features(level.map_or(0, |index| index + 1)).map(|it| (it, "require")));
    for (sign, name) in features.iter().filter_map(|it| it.split_at_checked(1)) {
        policies.insert(name, if sign == "-" { "disable" } else { "require" });
    }
    let cpu = match model {
        "host" => element("cpu").with("mode", "host-passthrough"),
        "host-model" => element("cpu").with("mode", "host-model"),
        "max" => element("cpu").with("mode", "maximum"),
        _ => element("cpu")
            .with("mode", "custom")
            .child(element("model").with("fallback", "forbid").text(name)),
    };
    cpu.children(
        policies
            .into_iter()
            .map(|(name, policy)| element("feature").with("policy", policy).with("name", name)),
    )
}

pub fn features_of(cpu: Node<'_, '_>) -> Vec<String> {
    let signed = |feature: Node<'_, '_>| {
        let is_off = matches!(feature.get("@policy"), Some("disable" | "forbid"));
        Some(format!("{}{}", if is_off { '-' } else { '+' }, feature.get("@name")?))
    };
    cpu.all("feature").into_iter().filter_map(signed).collect()
}

pub fn model_of(domain: Node<'_, '_>) -> String {
    let features = domain.all("cpu").first().copied().map(features_of).unwrap_or_default();
    let has_level =
        |index: &usize| level_features(index + 1).all(|it| features.contains(&format!("+{it}")));
    match (domain.get("cpu@mode"), domain.get("cpu/model").unwrap_or(PORTABLE)) {
        (Some("host-passthrough"), _) => "host",
        (Some("host-model"), _) => "host-model",
        (Some("maximum"), _) => "max",
        (_, PORTABLE) => (0..LEVELS.len()).rfind(has_level).map_or(PORTABLE, |it| LEVELS[it].0),
        (_, model) => model,
    }
    .into()
}

/// The domain with another model. Its layout stays, and so do the features that `keeps` takes, other
/// than those that came with the old model.
pub fn with_model(text: &str, model: &str, keeps: impl Fn(&String) -> bool) -> Result<String> {
    amend(text, |domain, splice| {
        let old = domain.all("cpu").first().copied();
        let is_of_level = |feature: &str| {
            let is_listed = feature == "-svm"
                || level_features(LEVELS.len()).any(|it| feature.strip_prefix('+') == Some(it));
            is_listed && domain.get("cpu/model") == Some(PORTABLE)
        };
        let mut features = old.map(features_of).unwrap_or_default();
        features.retain(|it| keeps(it) && !is_of_level(it));
        let layout = ["cpu/topology", "cpu/numa"].map(|path| domain.all(path)).concat();
        let new = cpu(model, &features, domain.get("@type") == Some("kvm"));
        let new = layout.iter().fold(new, |new, node| new.markup(&text[node.range()]));
        splice.set_child(domain, "cpu", Some(new));
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_model_reads_back_and_keeps_the_layout_and_an_administrators_features() {
        let mut text = "<domain type='kvm'><cpu><topology cores='2'/><feature policy='disable' name='hle'/></cpu></domain>".to_owned();
        for model in ["x86-64-v3", "x86-64-v2", "host", "Nehalem", "host-model", "qemu64", "max"] {
            text = with_model(&text, model, |_| true).unwrap();
            assert_eq!(model_of(crate::xml::parse(&text).unwrap().root_element()), model);
        }
        let document = crate::xml::parse(&text).unwrap();
        let cpu = document.root_element().all("cpu")[0];
        assert_eq!((features_of(cpu), cpu.get("topology@cores")), (vec!["-hle".into()], Some("2")));
    }
}
