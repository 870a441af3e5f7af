//! Validates a value with the part of OpenAPI that our CRDs use, and says how to fix it.

use serde_json::{Map, Value};

use crate::manifest::field_within;
use crate::names::suggestion;

/// A field, and what is wrong with it.
pub type Fault = (String, String);

pub fn walk(schema: &Value, value: &Value, field: &str, faults: &mut Vec<Fault>) {
    let wanted = schema["type"].as_str().unwrap_or_default();
    let fault = match (wanted, value) {
        ("object", Value::Object(fields)) => return of_object(schema, fields, field, faults),
        ("array", Value::Array(items)) => return of_list(schema, items, field, faults),
        ("string" | "", Value::String(text)) => of_text(schema, text),
        ("integer", Value::Number(number))
            if number.as_f64().is_some_and(|number| number.fract() == 0.0) =>
        {
            beyond(schema, ["minimum", "maximum"], number.as_f64().unwrap_or_default())
                .map(|limit| format!("must be {limit}, not {number}"))
        }
        ("boolean", Value::Bool(_)) | ("number", Value::Number(_)) | ("", _) => None,
        _ => Some(mistyped(wanted, value, field)),
    };
    faults.extend(fault.map(|fault| (field.into(), fault)));
}

/// As in `at least 1`.
fn beyond(schema: &Value, [least, most]: [&str; 2], amount: f64) -> Option<String> {
    let below = schema[least]
        .as_f64()
        .filter(|least| amount < *least)
        .map(|least| format!("at least {least}"));
    below.or(schema[most]
        .as_f64()
        .filter(|most| amount > *most)
        .map(|most| format!("at most {most}")))
}

fn of_object(schema: &Value, fields: &Map<String, Value>, field: &str, faults: &mut Vec<Fault>) {
    let known =
        || schema["properties"].as_object().into_iter().flat_map(Map::keys).map(String::as_str);
    let mut hints = Vec::new();
    for (key, value) in fields {
        match schema["properties"].get(key).or(schema.get("additionalProperties")) {
            Some(inner) => walk(inner, value, &field_within(field, key), faults),
            None => {
                let hint = suggestion(key, known());
                let advice = match &*hint {
                    "" if known().count() <= 8 => {
                        format!("; the fields here are {}", known().collect::<Vec<_>>().join(", "))
                    }
                    "" => "; check its indentation".into(),
                    _ => hint.clone(),
                };
                faults.push((field_within(field, key), format!("is not a known field{advice}")));
                hints.push(hint);
            }
        }
    }
    for key in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        // A misspelt field is not also reported as missing.
        if !fields.contains_key(key) && !hints.contains(&suggestion(key, [key])) {
            faults.push((field_within(field, key), "is missing".into()));
        }
    }
    let size = beyond(schema, ["minProperties", "maxProperties"], fields.len() as f64);
    faults.extend(size.map(|limit| (field.into(), format!("must have {limit} entries"))));
}

fn of_list(schema: &Value, items: &[Value], field: &str, faults: &mut Vec<Fault>) {
    if let Some(limit) = beyond(schema, ["minItems", "maxItems"], items.len() as f64) {
        return faults.push((
            field.into(),
            format!("must have {limit} of its entries, not {}", items.len()),
        ));
    }
    let keys: Vec<_> = schema["x-kubernetes-list-map-keys"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .collect();
    for (index, item) in items.iter().enumerate() {
        let field = format!("{field}[{index}]");
        walk(&schema["items"], item, &field, faults);
        if !keys.is_empty()
            && items[..index].iter().any(|earlier| keys.iter().all(|key| earlier[key] == item[key]))
        {
            faults.push((
                field,
                format!("has the {} of an earlier entry; keep one", keys.join(" and ")),
            ));
        }
    }
}

fn of_text(schema: &Value, text: &str) -> Option<String> {
    if let Some(choices) = schema["enum"].as_array() {
        let choices: Vec<_> = choices.iter().filter_map(Value::as_str).collect();
        return (!choices.contains(&text)).then(|| {
            format!("must be one of {}{}", choices.join(", "), suggestion(text, choices.clone()))
        });
    }
    if let Some(limit) = beyond(schema, ["minLength", "maxLength"], text.chars().count() as f64) {
        return Some(if text.is_empty() {
            "must not be empty".into()
        } else {
            format!("must have {limit} characters")
        });
    }
    let pattern = schema["pattern"].as_str()?;
    let matches = regex_lite::Regex::new(pattern).is_ok_and(|pattern| pattern.is_match(text));
    (!matches).then(|| {
        schema["x-shape"]
            .as_str()
            .map_or(format!("must match {pattern}"), |shape| format!("must be {shape}"))
    })
}

fn mistyped(wanted: &str, value: &Value, field: &str) -> String {
    match (wanted, value) {
        // The value is not repeated, as YAML has already made 22.1 of 22.10.
        ("string", Value::Number(_)) => {
            "must be text, and YAML reads this as a number; put it in quotes".into()
        }
        ("string", Value::Bool(_)) => {
            "must be text, and YAML reads this as true or false; put it in quotes".into()
        }
        ("integer", Value::String(text)) if text.parse::<i64>().is_ok() => {
            "must be a number; remove the quotes".into()
        }
        ("integer", Value::String(text)) if let Some(number) = in_unit_of(field, text) => {
            format!("must be a number with no unit; for {text}, write {number}")
        }
        ("integer", _) => "must be a whole number".into(),
        ("boolean", _) => "must be true or false, with no quotes".into(),
        ("array", _) => "must be a list; begin each entry with '- '".into(),
        ("object", _) => "must have fields of its own, such as {name: NAME}".into(),
        _ => format!("must be a {wanted}"),
    }
}

/// A size such as `4Gi`, in the unit that the field's name ends in.
fn in_unit_of(field: &str, size: &str) -> Option<f64> {
    let power = |unit: &str| {
        "KMGT".find(unit.chars().next()?.to_ascii_uppercase()).map(|power| power as i32)
    };
    let (number, unit) = size.split_at(size.find(char::is_alphabetic)?);
    let own = ["MiB", "GiB"].into_iter().find(|own| field.ends_with(own))?;
    Some(number.trim().parse::<f64>().ok()? * 1024_f64.powi(power(unit)? - power(own)?))
        .filter(|number| number.fract() == 0.0)
}
