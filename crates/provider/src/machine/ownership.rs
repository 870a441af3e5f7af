//! Which of the VMs that a backend shows is ours. Pure.

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::identity::Identity;
use banlieue_api::names::annotation;

use crate::Mark;

#[derive(Debug, PartialEq)]
pub enum Sighting {
    /// The index of the one VM that has our whole mark.
    Ours(usize),
    /// `namesake` says why no VM may be created either.
    Absent { namesake: Option<Problem> },
    /// Creating and deleting must both wait.
    InFlight(Problem),
    /// Nothing may be touched.
    Ambiguous(Problem),
}

/// Each VM comes as its mark, its hardware UUID and its name.
pub fn judge<'a>(
    identity: &Identity,
    vms: impl Iterator<Item = (&'a Mark, &'a str, &'a str)>,
    in_flight: Option<String>,
) -> Sighting {
    let genuine = vms
        .enumerate()
        .filter(|(_, (mark, uuid, _))| mark.is_on(uuid) && mark.identity.is_namesake_of(identity));
    let (ours, namesakes): (Vec<_>, Vec<_>) =
        genuine.partition(|(_, (mark, ..))| mark.identity.id == identity.id);
    match (&ours[..], in_flight) {
        ([_, _, ..], _) => {
            let names = ours.iter().map(|(_, (.., name))| *name).collect::<Vec<_>>().join(" and ");
            let message = format!(
                "{names} each carry this machine's mark, so none is touched; remove the mark from all but one"
            );
            Sighting::Ambiguous(Problem::new(Reason::DuplicateMark, message))
        }
        (_, Some(task)) => {
            Sighting::InFlight(Problem::new(Reason::BackendBusy, format!("waiting for {task}")))
        }
        ([(index, _)], None) => Sighting::Ours(*index),
        ([], None) => {
            let namesake = namesakes.first().map(|(_, (mark, _, name))| {
                let message = format!(
                    "the VM {name} was made for an earlier object of this namespace and name, so no second one is \
                     made; to take it back, apply this one anew with spec.adopt, or annotate the VirtualMachine (or the machine, if it has none) \
                     with {}={} (kubectl annotate --overwrite)",
                    annotation::MACHINE_ID,
                    mark.identity.id,
                );
                Problem::new(Reason::IdentityConflict, message)
            });
            Sighting::Absent { namesake }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::fixtures::identity;

    fn mark(id: &str) -> Mark {
        let identity = Identity { id: id.into(), ..identity() };
        Mark {
            state: Default::default(),
            identity,
            hardware_uuid: "uuid".into(),
            finished: true,
            origin: String::new(),
            mac_addresses: Default::default(),
        }
    }

    fn judged(vms: &[(&Mark, &str)], in_flight: Option<&str>) -> Sighting {
        judge(
            &identity(),
            vms.iter().map(|(mark, uuid)| (*mark, *uuid, "vm")),
            in_flight.map(Into::into),
        )
    }

    #[test]
    fn a_clone_is_a_stranger() {
        let ours = mark(&identity().id);
        assert_eq!(judged(&[(&ours, "other")], None), Sighting::Absent { namesake: None });
        assert_eq!(judged(&[(&ours, "other"), (&ours, "UUID")], None), Sighting::Ours(1));
    }

    #[test]
    fn two_full_matches_are_both_left_alone() {
        let ours = mark(&identity().id);
        assert!(matches!(
            judged(&[(&ours, "uuid"), (&ours, "uuid")], None),
            Sighting::Ambiguous(_)
        ));
    }

    #[test]
    fn a_running_task_is_not_absence() {
        assert!(matches!(judged(&[], Some("a clone")), Sighting::InFlight(_)));
    }

    #[test]
    fn an_earlier_id_blocks_creation_but_not_our_own_vm() {
        let (earlier, ours) = (mark("earlier"), mark(&identity().id));
        let Sighting::Absent { namesake: Some(problem) } = judged(&[(&earlier, "uuid")], None)
        else {
            panic!("not blocked")
        };
        assert!(problem.message.contains("banlieue.io/machine-id=earlier"));
        assert_eq!(judged(&[(&earlier, "uuid"), (&ours, "uuid")], None), Sighting::Ours(1));
    }
}
