//! Which members a pool deletes, and how many it creates.

use banlieue_api::condition::Reason;
use banlieue_api::pool::{MEMBER_LIMIT, VirtualMachinePoolSpec};

use super::member::{Member, State};

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub create: usize,
    /// The members that timed out or stopped.
    pub failed: Vec<String>,
    /// The members that are being replaced, or are too many.
    pub retire: Vec<String>,
    /// What keeps the pool from reaching its size.
    pub limit: Option<Reason>,
    /// When time alone changes the plan.
    pub deadline: Option<i64>,
}

/// `addresses` is how many are free, if the pool hands them out. While it `backs_off`, it creates nothing.
pub fn plan(
    spec: &VirtualMachinePoolSpec,
    members: &[Member],
    addresses: Option<usize>,
    backs_off: bool,
    now: i64,
) -> Plan {
    let [warm, most, surge] =
        [spec.warm_replicas, spec.max_replicas, spec.max_surge].map(|count| count as usize);
    let mut members: Vec<_> = members.iter().collect();
    members.sort_by_key(|member| (member.since, &member.name));
    let mut plan = Plan::default();
    let mut claimed = 0;
    let mut leaving = 0;
    let mut fresh = Vec::new();
    let mut starting = Vec::new();
    let mut stale = Vec::new();
    let mut unreachable = Vec::new();
    for member in members {
        let lifetime = match member.state {
            State::Provisioning => Some(spec.provisioning_timeout_seconds),
            State::Available => spec.max_idle_seconds,
            _ => None,
        };
        let end = lifetime.map(|seconds| member.since + i64::from(seconds));
        let is_over = end.is_some_and(|end| end <= now);
        plan.deadline = plan.deadline.into_iter().chain(end.filter(|_| !is_over)).min();
        let name = member.name.clone();
        match member.state {
            State::Leaving => leaving += 1,
            State::Claimed => claimed += 1,
            State::Failed => plan.failed.push(name),
            State::Superseded => plan.retire.push(name),
            State::Provisioning if is_over => plan.failed.push(name),
            State::Provisioning if member.is_outdated => plan.retire.push(name),
            State::Provisioning => starting.push(name),
            State::Available if is_over || member.is_outdated => stale.push(name),
            State::Available => fresh.push(name),
            State::Unreachable => unreachable.push(name),
        }
    }

    plan.retire.extend(starting.split_off(warm.saturating_sub(fresh.len()).min(starting.len())));
    plan.retire.extend(fresh.drain(..fresh.len().saturating_sub(warm)));
    // Old members go as their replacements become ready.
    let needed = warm - fresh.len();
    plan.retire.extend(stale.drain(..stale.len().saturating_sub(needed)));
    plan.retire.extend(unreachable.drain(..unreachable.len().saturating_sub(needed - stale.len())));

    let mut old = [unreachable, stale].concat();
    let kept = claimed + fresh.len() + starting.len();
    let wanted = needed - starting.len();
    let has_others_going = leaving + plan.retire.len() + plan.failed.len() > 0;
    // A pool that was stored above the limit keeps the members that it has, and grows no further.
    let ceiling = most.min(MEMBER_LIMIT as usize);
    // If there is no room for a replacement, one old member goes first. Never more than one, as its
    // replacement may fail.
    let is_full = (kept + old.len() >= ceiling || addresses == Some(0)) && !has_others_going;
    let making_room = usize::from(wanted > 0 && starting.is_empty() && is_full && !backs_off);
    plan.retire.extend(
        old.drain(..(kept + old.len()).saturating_sub(most).max(making_room).min(old.len())),
    );

    let room = ceiling.saturating_sub(kept + old.len());
    plan.limit = match addresses {
        _ if room + old.len() < wanted => Some(Reason::MaxReplicasReached),
        Some(free) if free + old.len() < wanted => Some(Reason::AddressRangeExhausted),
        _ => None,
    };
    if !backs_off {
        // A member takes up room until it is gone.
        plan.create = wanted
            .min(room.saturating_sub(leaving + plan.retire.len() + plan.failed.len()))
            .min(surge.saturating_sub(starting.len()))
            .min(addresses.unwrap_or(usize::MAX));
    }
    plan
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn spec(warm: u32, most: u32, surge: u32) -> VirtualMachinePoolSpec {
        let template = json!({"spec": {"classRef": {"name": "c"}}});
        from_value(json!({"template": template, "readiness": "GuestReady", "warmReplicas": warm, "maxReplicas": most, "maxSurge": surge})).unwrap()
    }

    fn member(name: &str, state: State, is_outdated: bool) -> Member {
        Member { name: name.into(), state, since: 0, is_outdated }
    }

    #[test]
    fn time_ends_a_slow_start_and_a_long_wait() {
        let spec = VirtualMachinePoolSpec { max_idle_seconds: Some(60), ..spec(2, 4, 2) };
        let members =
            [member("slow", State::Provisioning, false), member("idle", State::Available, false)];
        let at = |now| plan(&spec, &members, None, false, now);
        assert_eq!(at(59), Plan { deadline: Some(60), ..Plan::default() });
        assert_eq!(at(60), Plan { create: 1, deadline: Some(1800), ..Plan::default() });
        assert_eq!(at(1800), Plan { create: 2, failed: vec!["slow".into()], ..Plan::default() });
    }

    #[test]
    fn with_no_room_or_no_address_one_old_member_goes_first() {
        let old = [member("a", State::Available, true), member("b", State::Available, true)];
        assert_eq!(
            plan(&spec(2, 2, 2), &old, None, false, 0),
            Plan { retire: vec!["a".into()], ..Plan::default() }
        );
        assert_eq!(plan(&spec(2, 9, 2), &old, Some(0), false, 0).retire, ["a"]);
        assert_eq!(plan(&spec(2, 2, 2), &old, None, true, 0), Plan::default());
        let one_going = [member("a", State::Leaving, true), old[1].clone()];
        assert_eq!(plan(&spec(2, 2, 2), &one_going, None, false, 0), Plan::default());
        assert_eq!(
            plan(&spec(2, 9, 2), &one_going, Some(0), false, 0),
            Plan { limit: Some(Reason::AddressRangeExhausted), ..Plan::default() }
        );
    }

    #[test]
    fn a_pool_above_the_limit_neither_grows_past_it_nor_loses_members() {
        let huge = spec(1_000_000, 1_000_000, 1_000_000);
        assert_eq!(plan(&huge, &[], None, false, 0).create, MEMBER_LIMIT as usize);
        let members = vec![member("a", State::Available, false); 1200];
        let limit = Some(Reason::MaxReplicasReached);
        assert_eq!(plan(&huge, &members, None, false, 0), Plan { limit, ..Plan::default() });
    }

    #[test]
    fn unreachable_members_wait_for_their_replacements_and_superseded_ones_do_not() {
        let all = |state| ["a", "b", "c"].map(|name| member(name, state, false));
        let mut lost = all(State::Unreachable);
        assert_eq!(
            plan(&spec(3, 9, 2), &lost, None, false, 0),
            Plan { create: 2, ..Plan::default() }
        );
        assert_eq!(plan(&spec(3, 3, 2), &lost, None, false, 0).retire, ["a"]);
        lost[0].state = State::Leaving;
        assert_eq!(plan(&spec(3, 3, 2), &lost, None, false, 0), Plan::default());
        assert_eq!(plan(&spec(3, 9, 2), &all(State::Superseded), None, false, 0).retire.len(), 3);
    }

    #[test]
    fn any_history_keeps_the_limits_and_ends_warm() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let warm = random.usize(0..6);
            let spare = random.usize(0..4);
            let surge = random.usize(1..4);
            let spec = spec(warm as u32, (warm + spare) as u32, surge as u32);
            let mut members = Vec::<Member>::new();
            let count = |members: &[Member], state| {
                members.iter().filter(|member| member.state == state).count()
            };
            for step in 0..100 {
                let plan = plan(&spec, &members, None, false, 0);
                let available = count(&members, State::Available);
                let has_room =
                    count(&members, State::Claimed) + count(&members, State::Unreachable) < spare;
                let goes = |member: &Member| {
                    plan.retire.contains(&member.name) || plan.failed.contains(&member.name)
                };
                assert!(
                    !members.iter().any(|member| member.state == State::Claimed && goes(member)),
                    "seed {seed}"
                );
                members.retain(|member| !goes(member));
                assert!(
                    !has_room || count(&members, State::Available) >= available.min(warm),
                    "seed {seed}"
                );
                members.extend(
                    (0..plan.create).map(|number| {
                        member(&format!("{step}-{number}"), State::Provisioning, false)
                    }),
                );
                assert!(
                    members.len() <= warm + spare && count(&members, State::Provisioning) <= surge,
                    "seed {seed}"
                );

                let is_calm = step >= 60;
                members
                    .retain(|member| member.state != State::Claimed || !(is_calm || random.bool()));
                for member in &mut members {
                    match (member.state, if is_calm { 0 } else { random.u8(0..8) }) {
                        (State::Provisioning, 0..=4) => member.state = State::Available,
                        (State::Available, 1) => member.state = State::Claimed,
                        (State::Available, 2) => member.state = State::Unreachable,
                        (State::Available | State::Provisioning, 5) => member.state = State::Failed,
                        (_, 6) => member.is_outdated = true,
                        _ => {}
                    }
                }
            }
            assert!(
                members.len() == warm
                    && members
                        .iter()
                        .all(|member| member.state == State::Available && !member.is_outdated),
                "seed {seed}"
            );
        }
    }
}
