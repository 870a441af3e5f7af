//! Merge patches, and server-side apply.

use serde_json::{Value, json};

use super::items;

/// As in RFC 7386.
pub fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else { return target.clone_from(patch) };
    if !target.is_object() {
        *target = json!({});
    }
    for (name, change) in changes {
        match change {
            Value::Null => drop(target.as_object_mut().map(|fields| fields.remove(name))),
            _ => merge(&mut target[name], change),
        }
    }
}

/// Applies one manager's `config`. What it applied `earlier` and now leaves out is removed, unless one
/// of the `others` has applied that too. Conflicts are always forced.
pub fn apply(
    target: &mut Value,
    config: &Value,
    earlier: &Value,
    others: &[&Value],
    schema: &Value,
) {
    let kept: Vec<_> = others.iter().copied().chain([config]).collect();
    prune(target, earlier, &kept, schema);
    overlay(target, config, schema);
}

/// Whether two items of a keyed list are the same one.
fn is_same_item(one: &Value, other: &Value, schema: &Value) -> bool {
    let mut keys = items(&schema["x-kubernetes-list-map-keys"]).iter().map(super::text);
    keys.all(|key| one[key] == other[key])
}

fn is_keyed(schema: &Value) -> bool {
    schema["x-kubernetes-list-type"] == "map"
}

/// Gives whether `target` itself is to go.
fn prune(target: &mut Value, earlier: &Value, kept: &[&Value], schema: &Value) -> bool {
    let is_empty = match (target, earlier) {
        (Value::Object(fields), Value::Object(applied)) => {
            fields.retain(|name, field| {
                let kept: Vec<_> = kept.iter().filter_map(|config| config.get(name)).collect();
                let schema = &schema["properties"][name];
                !applied.get(name).is_some_and(|earlier| prune(field, earlier, &kept, schema))
            });
            fields.is_empty()
        }
        (Value::Array(all), Value::Array(applied)) if is_keyed(schema) => {
            all.retain_mut(|item| {
                let is_it = |other: &&Value| is_same_item(item, other, schema);
                let Some(earlier) = applied.iter().find(is_it) else { return true };
                let kept: Vec<_> =
                    kept.iter().filter_map(|it| items(it).iter().find(is_it)).collect();
                prune(item, earlier, &kept, &schema["items"]);
                !kept.is_empty()
            });
            all.is_empty()
        }
        _ => true,
    };
    is_empty && kept.is_empty()
}

fn overlay(target: &mut Value, config: &Value, schema: &Value) {
    match (target, config) {
        (Value::Object(fields), Value::Object(applied)) => {
            for (name, value) in applied {
                overlay(
                    fields.entry(name).or_insert(Value::Null),
                    value,
                    &schema["properties"][name],
                );
            }
        }
        (Value::Array(all), Value::Array(applied)) if is_keyed(schema) => {
            for value in applied {
                match all.iter_mut().find(|item| is_same_item(item, value, schema)) {
                    Some(item) => overlay(item, value, &schema["items"]),
                    None => all.push(value.clone()),
                }
            }
        }
        (target, _) => target.clone_from(config),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manager_takes_back_only_what_it_alone_has_applied() {
        let rows = json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]});
        let schema = json!({"properties": {"rows": rows}});
        let ours = json!({"rows": [{"name": "a"}], "shared": 1, "own": 2});
        let theirs = json!({"rows": [{"name": "b"}], "shared": 1});
        let mut object = json!({"patched": 3});
        apply(&mut object, &ours, &Value::Null, &[], &schema);
        apply(&mut object, &theirs, &Value::Null, &[&ours], &schema);
        assert_eq!(object["rows"], json!([{"name": "a"}, {"name": "b"}]));
        apply(&mut object, &json!({}), &ours, &[&theirs], &schema);
        assert_eq!(object, json!({"rows": [{"name": "b"}], "shared": 1, "patched": 3}));
    }
}
