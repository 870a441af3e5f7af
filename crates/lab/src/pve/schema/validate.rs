//! Proxmox's dialect of JSON Schema.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use regex_lite::Regex;
use serde_json::Value;

use super::formats;
use crate::pve::config::Values;
use crate::pve::property::{boolean, family};

pub type Verdict = Result<(), String>;

/// What is wrong, by key.
pub fn object(properties: &Value, given: &Values) -> Values {
    let mut errors = Values::new();
    for (key, text) in given {
        let Some(rule) = rule_for(properties, key) else {
            let text = "property is not defined in schema and the schema does not allow \
                        additional properties";
            errors.insert(key.clone(), text.into());
            continue;
        };
        if let Err(error) = value(rule, text) {
            errors.insert(key.clone(), error);
        }
        if let Some(other) = rule["requires"].as_str().filter(|it| !given.contains_key(*it)) {
            errors
                .insert(other.into(), format!("missing property - '{key}' requires this property"));
        }
    }
    for (key, rule) in properties.as_object().into_iter().flatten() {
        if !given.contains_key(key) && rule["optional"] != 1 && rule["alias"].is_null() {
            errors.insert(key.clone(), "property is missing and it is not optional".into());
        }
    }
    errors
}

/// The schemas write `scsi[n]` and do not say how far `n` goes.
fn rule_for<'a>(properties: &'a Value, key: &str) -> Option<&'a Value> {
    let family = family(key);
    let slots = match family {
        "parallel" => 3,
        "ide" | "serial" => 4,
        "sata" => 6,
        "numa" => 8,
        "virtiofs" => 10,
        "usb" => 14,
        "virtio" | "hostpci" => 16,
        "scsi" => 31,
        "unused" => 256,
        _ => 32,
    };
    properties.get(key).filter(|_| !key.ends_with("[n]")).or_else(|| {
        let index: u32 = key[family.len()..].parse().ok()?;
        let exists = index < slots && key == format!("{family}{index}");
        properties.get(format!("{family}[n]")).filter(|_| exists)
    })
}

fn value(rule: &Value, text: &str) -> Verdict {
    let kind = rule["type"].as_str().unwrap_or_default();
    let typed = match kind {
        "boolean" => matches!(text, "0" | "1"),
        "integer" => text.parse::<i64>().is_ok(),
        "number" => text.parse::<f64>().is_ok_and(f64::is_finite),
        _ => true,
    };
    require(typed, || format!("type check ('{kind}') failed - got '{text}'"))?;
    if let Some(choices) = rule["enum"].as_array() {
        require(choices.iter().any(|choice| choice == text), || {
            let choices: Vec<_> = choices.iter().filter_map(Value::as_str).collect();
            format!(
                "value '{text}' does not have a value in the enumeration '{}'",
                choices.join(", ")
            )
        })?;
    }
    if let Some(pattern) = rule["pattern"].as_str() {
        require(fits(pattern, text), || "value does not match the regex pattern".into())?;
    }
    let number = text.parse::<f64>().ok();
    let length = Some(text.chars().count() as f64);
    for (name, measure, sign, before, after) in [
        ("minimum", number, -1.0, "must have a minimum value of", ""),
        ("maximum", number, 1.0, "must have a maximum value of", ""),
        ("minLength", length, -1.0, "must be at least", " characters long"),
        ("maxLength", length, 1.0, "may only be", " characters long"),
    ] {
        let limit = rule[name].as_f64().or_else(|| rule[name].as_str()?.parse().ok());
        if let Some((measure, limit)) = measure.zip(limit) {
            require((measure - limit) * sign <= 0.0, || format!("value {before} {limit}{after}"))?;
        }
    }
    match &rule["format"] {
        Value::Null => Ok(()),
        Value::String(name) => formats::check(name, text),
        keys => property_string(keys, text).map(drop),
    }
    .map_err(|error| format!("invalid format - {error}"))
}

pub fn property_string(keys: &Value, text: &str) -> Result<Values, String> {
    let mut given = Values::new();
    let mut add = |key: &str, text: &str| {
        let text =
            if keys[key]["type"] == "boolean" { boolean(text).unwrap_or(text) } else { text };
        let is_new = given.insert(key.into(), text.into()).is_none();
        require(is_new, || format!("duplicate key in comma-separated list property: {key}"))
    };
    for part in text.split(',').filter(|part| !part.trim().is_empty()) {
        match part.split_once('=') {
            Some(("", _) | (_, "")) => {
                return Err("missing key in comma-separated list property".into());
            }
            Some((key, text)) => {
                if let Some(named) = keys[key]["keyAlias"].as_str() {
                    add(named, key)?;
                }
                add(keys[key]["alias"].as_str().unwrap_or(key), text)?;
            }
            None => {
                let mut rules = keys.as_object().into_iter().flatten();
                let default = rules.find(|(_, rule)| rule["default_key"] == 1);
                add(
                    default.ok_or("value without key, but schema does not define a default key")?.0,
                    part,
                )?;
            }
        }
    }
    let errors: String =
        object(keys, &given).iter().map(|(key, error)| format!(" {key}: {error}")).collect();
    if errors.is_empty() { Ok(given) } else { Err(format!("format error{errors}")) }
}

pub fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(otherwise()) }
}

/// Whether the whole text matches a pattern in Perl's syntax. Nothing matches a broken one.
pub fn fits(pattern: &str, text: &str) -> bool {
    static COMPILED: LazyLock<Mutex<HashMap<String, Option<Arc<Regex>>>>> =
        LazyLock::new(Mutex::default);
    let compile = || {
        let plain = pattern.replace("(?^:", "(?-i:").replace("(?^", "(?").replace("{,", "{0,");
        Regex::new(&format!("^(?:{plain})$")).ok().map(Arc::new)
    };
    let regex = COMPILED.lock().entry(pattern.into()).or_insert_with(compile).clone();
    regex.is_some_and(|regex| regex.is_match(text))
}
