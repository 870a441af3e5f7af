//! Tickets and effective permissions.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use crate::pve::access::{ROOT, normal_path, privileges};
use crate::pve::call::Call;
use crate::pve::failure::{Failure, Outcome};
use crate::pve::property::random;
use crate::pve::state::epoch;
use crate::pve::{PASSWORD, ROOT_PASSWORD, USER};

/// A ticket that is still good will do as the password.
pub fn ticket(call: &mut Call) -> Outcome<Value> {
    let (mut user, password): (String, String) =
        (call.required("username")?, call.required("password")?);
    if let Some(realm) = call.param("realm").filter(|_| !user.contains('@')) {
        user = format!("{user}@{realm}");
    }
    let renews = call.state.tickets.get(&password).is_some_and(|(owner, _)| *owner == user);
    if !renews && !matches!((&*user, &*password), (ROOT, ROOT_PASSWORD) | (USER, PASSWORD)) {
        return Err(Failure::new(401, "authentication failure"));
    }
    let now = epoch();
    let sign = || BASE64_STANDARD.encode(random::<64>());
    let ticket = format!("PVE:{user}:{now:08X}::{}", sign());
    let csrf = format!("{now:08X}:{}", sign());
    call.state.tickets.insert(ticket.clone(), (user.clone(), csrf.clone()));
    Ok(json!({
        "username": user, "ticket": ticket, "CSRFPreventionToken": csrf, "clustername": "lab",
        "cap": {},
    }))
}

/// The value of a privilege says whether it propagates. One that a VM has from its pool is there,
/// with the value 0.
pub fn permissions(call: &mut Call) -> Outcome<Value> {
    if let Some(other) = call.optional::<String>("userid") {
        if !call.owns_task_of(&other) {
            call.demand("/access", "Sys.Audit")?;
        }
        call.user = other;
    }
    let on = |path: &str| -> Map<String, Value> {
        let held = privileges(call.state.options.version).filter(|it| call.may(path, it));
        held.map(|it| (it.into(), u8::from(call.inherits(path, it)).into())).collect()
    };
    if let Some(path) = call.param("path") {
        return Ok(json!({path: on(&normal_path(path))}));
    }
    let usual = "/ /access /access/groups /nodes /pool /sdn /storage /vms".split(' ');
    let members = call.state.vms.iter().filter(|(_, vm)| vm.pool.is_some());
    let paths = usual.map(String::from).chain(call.state.acl.keys().cloned());
    let paths = paths.chain(members.map(|(vmid, _)| format!("/vms/{vmid}")));
    Ok(paths
        .map(|path| (on(&path), path))
        .filter(|it| !it.0.is_empty())
        .map(|it| (it.1, it.0))
        .collect())
}
