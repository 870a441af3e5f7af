//! Checks ProviderClasses, and reports on them.

use std::sync::Arc;

use banlieue_api::backends::{BACKENDS, BackendKinds};
use banlieue_api::condition::{ConditionType, Problem, Reason};
use banlieue_api::provider_class::{AccessRule, ProviderClass, ProviderClassSpec};
use banlieue_runtime::{Error, Next};
use kube::ResourceExt;
use serde_json::json;

use crate::context::Context;

pub async fn reconcile(class: Arc<ProviderClass>, context: Arc<Context>) -> Result<Next, Error> {
    let name = class.name_any();
    let old = class.status.clone().unwrap_or_default();
    let users = context
        .providers
        .state()
        .iter()
        .filter(|provider| provider.spec.provider_class_ref.name == name)
        .count();
    let mut new = old.clone();
    new.providers = Some(users as u32);
    new.conditions.set_from(ConditionType::Ready, check(&class.spec).err().as_ref());
    new.conditions
        .set_paused(class.spec.paused.then_some("the class's workloads are left as they are"));
    new.observed_generation = class.metadata.generation;
    new.conditions.stamp(class.metadata.generation);
    if new != old {
        let manager = &context.manager;
        manager
            .apply_status(&manager.cluster_api(), &*class, &manager.field_manager, json!(new))
            .await?;
    }
    Ok(Next::OnChange)
}

/// The class's backend, if pods can be run for it. Admission refuses the same rules, but can be off.
pub fn check(class: &ProviderClassSpec) -> Result<BackendKinds, Problem> {
    let invalid = |message| Err(Problem::new(Reason::ProviderClassInvalid, message));
    let Some(backend) = BackendKinds::named(&class.backend) else {
        let known = BACKENDS.map(|backend| backend.name).join(", ");
        return Err(Problem::new(
            Reason::Unsupported,
            format!("this release has no backend {}; it has: {known}", class.backend),
        ));
    };
    let repository = &class.image.repository;
    let tag = &class.image.tag;
    let is_made_of = |text: &str, marks: &str| {
        text.chars().all(|character| character.is_ascii_alphanumeric() || marks.contains(character))
    };
    if !is_made_of(repository, "-._/:[]")
        || repository.rsplit('/').next().is_some_and(|last| last.is_empty() || last.contains(':'))
    {
        return invalid(format!(
            "image.repository {repository:?} is not a repository; give the tag and the digest in their own fields"
        ));
    }
    if !is_made_of(tag, "-._") {
        return invalid(format!(
            "image.tag {tag:?} is not a tag; use letters, digits, '-', '.' and '_'"
        ));
    }
    if class.workload_namespace.as_ref().is_some_and(|namespace| namespace.starts_with("kube-")) {
        return invalid("workloadNamespace is one of Kubernetes' own; choose another".into());
    }
    match class
        .additional_rules
        .iter()
        .enumerate()
        .find_map(|(index, rule)| Some((index, forbidden_in(rule)?)))
    {
        Some((index, what)) => invalid(format!(
            "additionalRules[{index}] grants {what}, which no provider may have; remove it"
        )),
        None => Ok(backend),
    }
}

fn forbidden_in(rule: &AccessRule) -> Option<&str> {
    let mut all = rule.api_groups.iter().chain(&rule.resources).chain(&rule.verbs);
    let secrets = rule.resources.iter().find(|resource| *resource == "secrets");
    let verb =
        rule.verbs.iter().find(|verb| ["escalate", "bind", "impersonate"].contains(&verb.as_str()));
    all.find(|word| word.contains('*'))
        .or(secrets)
        .or(verb)
        .or(rule.non_resource_urls.first())
        .map(String::as_str)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn fault(field: &str, value: Value) -> Option<String> {
        let mut class = json!({"backend": "libvirt", "image": {"repository": "registry.test:5000/a/banlieue", "tag": "v1.0"}});
        class[field] = value;
        check(&serde_json::from_value(class).unwrap()).err().map(|problem| problem.message)
    }

    #[test]
    fn each_fault_of_a_class_is_named() {
        let rule =
            |resource, verb| json!([{"apiGroups": [""], "resources": [resource], "verbs": [verb]}]);
        assert_eq!(fault("additionalRules", rule("configmaps", "get")), None);
        let cases = [
            ("backend", json!("xen"), "no backend xen"),
            ("image", json!({"repository": "banlieue:v1", "tag": "v1"}), "image.repository"),
            ("image", json!({"repository": "banlieue", "tag": "v 1"}), "image.tag"),
            ("workloadNamespace", json!("kube-system"), "workloadNamespace"),
            ("additionalRules", rule("secrets", "get"), "grants secrets"),
            ("additionalRules", rule("*/status", "get"), "grants */status"),
            ("additionalRules", rule("users", "impersonate"), "grants impersonate"),
        ];
        for (field, value, expected) in cases {
            assert!(fault(field, value).unwrap().contains(expected), "{expected}");
        }
    }
}
