//! The firewall's settings. Nothing is filtered.

use serde_json::{Value, json};

use super::merged;
use crate::pve::call::Call;
use crate::pve::config::{Config, Values};
use crate::pve::failure::{Outcome, error, refuse_if};
use crate::pve::property::among;
use crate::pve::state::Vm;

fn settings(call: &Call) -> Values {
    call.params
        .iter()
        .filter(|(key, _)| !among("node vmid digest pos", key))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

fn vm<'a>(call: &'a mut Call) -> Outcome<&'a mut Vm> {
    let vmid: u32 = call.required("vmid")?;
    call.state.vms.get_mut(&vmid).ok_or_else(|| error!("VM {vmid} does not exist"))
}

/// The VM's, if the path names one, and else the datacenter's.
fn switches<'a>(call: &'a mut Call) -> Outcome<&'a mut Values> {
    match call.param("vmid") {
        Some(_) => Ok(&mut vm(call)?.firewall_options),
        None => Ok(&mut call.state.firewall_options),
    }
}

pub fn groups(call: &mut Call) -> Outcome<Value> {
    Ok(call.state.security_groups.iter().map(|name| json!({"group": name})).collect())
}

pub fn add_group(call: &mut Call) -> Outcome<Value> {
    let name = call.required::<String>("group")?.to_lowercase();
    refuse_if!(!call.state.security_groups.insert(name.clone()), "group" => "Security group '{name}' already exists");
    Ok(Value::Null)
}

pub fn options(call: &mut Call) -> Outcome<Value> {
    Ok(json!(switches(call)?))
}

pub fn set_options(call: &mut Call) -> Outcome<Value> {
    let settings = settings(call);
    switches(call)?.extend(settings);
    Ok(Value::Null)
}

fn digest(rules: &[Values]) -> String {
    Config::of(&[("rules", &format!("{rules:?}"))]).digest()
}

pub fn rules(call: &mut Call) -> Outcome<Value> {
    let rules = &vm(call)?.firewall_rules;
    Ok(rules
        .iter()
        .enumerate()
        .map(|(pos, rule)| merged(json!(rule), json!({"pos": pos, "digest": digest(rules)})))
        .collect())
}

/// It goes first, and is off unless the request says otherwise.
pub fn add_rule(call: &mut Call) -> Outcome<Value> {
    let mut rule = settings(call);
    rule.entry("enable".into()).or_insert("0".into());
    vm(call)?.firewall_rules.insert(0, rule);
    Ok(Value::Null)
}

pub fn remove_rule(call: &mut Call) -> Outcome<Value> {
    let (pos, expected): (usize, _) = (call.required("pos")?, call.optional::<String>("digest"));
    let rules = &mut vm(call)?.firewall_rules;
    let is_stale = expected.is_some_and(|expected| expected != digest(rules));
    refuse_if!(
        is_stale,
        "detected modified configuration - file changed by other user? Try again."
    );
    refuse_if!(pos >= rules.len(), "no rule at position {pos}");
    rules.remove(pos);
    Ok(Value::Null)
}
