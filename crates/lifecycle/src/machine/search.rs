//! Looks for a VM on the other Providers in its Provider's namespace.
//!
//! A machine that was restored from a backup names the host that its VM had then, and the VM may
//! have migrated since. So one host's answer does not prove that the VM is gone.

use std::ops::ControlFlow::Continue;
use std::time::Duration;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::infrastructure::machine::FoundOn;
use banlieue_api::provider::Provider;
use kube::ResourceExt;

use super::custody::report_foreign;
use super::decision::{Answer, DONE, Flow, Outcome, Read, fail, finish, need, or_fail, wait};
use super::lookup::{Lookup, conflict_with};
use super::{State, VmAndIntent};
use crate::ObservedVm;
use crate::custody::Custody;

/// How long a search that found nothing is believed, for a machine that is not being deleted.
const SEARCH_INTERVAL: Duration = Duration::from_secs(60);

pub(super) enum Search {
    /// Every Provider that could have the VM has answered, and none has it.
    Nowhere,
    /// The problem says where it is.
    Found(Problem),
    /// Another cluster holds it there.
    Foreign(Problem),
}

/// Fails if a Provider that does not answer could be the one that has the VM.
pub(super) fn search(state: &mut State) -> Flow<Search> {
    let mut unanswered = None;
    for name in other_providers(state)?.iter().map(ResourceExt::name_any) {
        match vm_on(state, &name)? {
            Ok(Some((vm, _))) => return note_found(state, name, &vm),
            Ok(None) => {}
            Err(error) => unanswered = Some((name, error)),
        }
    }
    let Some((name, error)) = unanswered else { return Continue(Search::Nowhere) };
    state.lookup = Lookup::Unknown;
    let message = format!(
        "the VM is not on Provider {}, and Provider {name}, which may have it, does not answer ({error}); fix or delete that Provider",
        state.environment.provider_name
    );
    fail(Reason::ConnectFailed, message)
}

/// Searches for a missing VM now and then, and says where it is so that the controller can follow it.
pub(super) fn follow(state: &mut State) -> Flow {
    let now = state.clock.uptime;
    state.memory.searched_at.take_if(|at| *at + SEARCH_INTERVAL <= now);
    if state.wants_migration() || state.memory.searched_at.is_some() {
        return DONE;
    }
    continue_if_nowhere(state)?;
    state.memory.searched_at = Some(now);
    DONE
}

/// Searches before a VM is created, if anything suggests that one of its name exists.
///
/// A backup may show a machine from before its VM was finished, though the VM has run and migrated
/// since. Such a machine has an intent that this process did not record, or has lost its owner. And
/// a VM of an earlier object may have been migrated by hand, which its new Provider lists only later.
pub(super) fn check_never_created(state: &mut State) -> Flow {
    if state.vm().is_some() || state.memory.searched_at.is_some() {
        return DONE;
    }
    let is_listed = state
        .provider()?
        .has_unclaimed_vm(&state.spec.identity.namespace, &state.spec.identity.name);
    let State { record, spec, .. } = state;
    if record.intent.is_some() || spec.has_lost_owner || record.saw_earlier_vm || is_listed {
        continue_if_nowhere(state)?;
        check_no_earlier_vm(state)?;
    }
    state.memory.searched_at = Some(state.clock.uptime);
    DONE
}

fn check_no_earlier_vm(state: &mut State) -> Flow {
    for provider_name in other_providers(state)?.iter().map(ResourceExt::name_any) {
        let Some((vm, _)) = or_fail(same_name_on(state, &provider_name)?)?.pop() else { continue };
        let conflict = conflict_with(&vm);
        state.findings.found_on =
            Some(FoundOn { provider_name, failure_domain: vm.failure_domain });
        return finish(Outcome::Polling(conflict, SEARCH_INTERVAL));
    }
    DONE
}

fn continue_if_nowhere(state: &mut State) -> Flow {
    match search(state)? {
        Search::Nowhere => DONE,
        Search::Found(problem) => finish(Outcome::Waiting(problem)),
        Search::Foreign(problem) => report_foreign(state, Vec::new(), problem),
    }
}

pub(super) fn report_missing(state: &mut State) -> Flow {
    if let Some(conflict) = state.identity_conflict() {
        return finish(Outcome::Waiting(conflict));
    }
    let remedy = match state.spec.is_of_cluster_api {
        true => "delete its Machine, and Cluster API creates another",
        false => "delete this object and apply it again",
    };
    let message = format!(
        "the VM {} is no longer on its backend, and is not created again empty; restore it there, or {remedy}",
        state.record.provider_id.as_deref().unwrap_or_default()
    );
    wait(Reason::BackendMissing, message)
}

/// Fails if another Provider has the VM too, or may have. Its disks there may be the same files.
pub(super) fn check_no_other_definition(state: &mut State) -> Flow {
    if !state.vm().is_some_and(|vm| vm.may_have_left && vm.mark.finished) {
        return DONE;
    }
    let here = or_fail(need(state.facts.current_intent.as_ref(), Read::CurrentIntent)?)?;
    // A Provider that has never been reached, or whose host is off, must not hold up every deletion for good.
    let may_run_it = |it: &&Provider| !it.failure_domains().is_empty() && !it.is_wholly_fenced();
    for other in other_providers(state)?.iter().filter(may_run_it) {
        let name = other.name_any();
        match vm_on(state, &name)? {
            Ok(None) => {}
            // Two Providers may name one host.
            Ok(Some((_, there))) if there == here => {}
            Ok(Some(_)) => {
                let message = format!(
                    "deletion is blocked: Provider {name} has this VM too, as after a migration by hand; undefine it on one of the two hosts"
                );
                return fail(Reason::DuplicateMark, message);
            }
            Err(error) => {
                let message = format!(
                    "Provider {name} may use the VM's disks too, and does not answer ({error}); fix or delete that Provider"
                );
                return fail(Reason::ConnectFailed, message);
            }
        }
    }
    DONE
}

pub(super) fn check_target(state: &mut State) -> Flow {
    foreign_on_target(state)?.map_or(DONE, |problem| report_foreign(state, Vec::new(), problem))
}

/// Whether another cluster holds the VM on a migration's target, once the source no longer has it.
pub(super) fn foreign_on_target(state: &State) -> Flow<Option<Problem>> {
    let target = state.spec.blueprint.settings.move_to.as_ref().map(|it| &it.provider_ref.name);
    let target = target.filter(|name| **name != state.environment.provider_name);
    // The migration itself reports a target that does not answer, and changes nothing then.
    if let (None, Some(target)) = (state.vm(), target)
        && let Ok(Some((vm, _))) = vm_on(state, target)?
        && let Custody::Foreign(problem) = state.custody_of(&vm)?
    {
        return Continue(Some(problem));
    }
    Continue(None)
}

fn other_providers(state: &State) -> Flow<Vec<Provider>> {
    need(state.facts.other_providers.as_ref(), Read::OtherProviders)
}

/// The VMs there that were created for an object of this namespace and name. A clone is none of them.
fn same_name_on(state: &State, provider: &str) -> Flow<Answer<Vec<VmAndIntent>>> {
    let vms = need(state.facts.vms_on.get(provider), Read::VmOn { provider: provider.into() })?;
    let is_named = |(vm, _): &VmAndIntent| {
        vm.mark.identity.has_same_name(&state.spec.identity) && vm.mark.is_on(&vm.hardware_uuid)
    };
    Continue(vms.map(|vms| vms.into_iter().filter(is_named).collect()))
}

fn vm_on(state: &State, provider: &str) -> Flow<Answer<Option<VmAndIntent>>> {
    let is_ours = |(vm, _): &VmAndIntent| vm.mark.identity == state.spec.identity;
    Continue(same_name_on(state, provider)?.map(|vms| vms.into_iter().find(is_ours)))
}

fn note_found(state: &mut State, provider_name: String, vm: &ObservedVm) -> Flow<Search> {
    let remedy = match state.spec.is_made_by_controller {
        true => "the controller follows it there",
        false => "set spec.providerRef to that",
    };
    let message = format!("the VM is on Provider {provider_name}; {remedy}");
    let failure_domain = vm.failure_domain.clone();
    state.findings.found_on = Some(FoundOn { provider_name, failure_domain });
    Continue(match state.custody_of(vm)? {
        Custody::Foreign(problem) => Search::Foreign(problem),
        Custody::Ours | Custody::ToTake => Search::Found(Problem::new(Reason::Pending, message)),
    })
}
