//! Caps the machines that are being changed at once in each failure domain. One that must wait
//! gives its worker back, so a slow domain holds up no other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use banlieue_lifecycle::machine::Urgency;
use parking_lot::Mutex;

/// By failure domain.
#[derive(Default)]
pub struct Slots(Mutex<BTreeMap<String, Domain>>);

#[derive(Default)]
struct Domain {
    holders: BTreeSet<String>,
    waiting: VecDeque<String>,
    limit: usize,
}

impl Slots {
    /// Takes a slot, or a place in the queue for one.
    pub fn take(&self, domain: &str, machine: &str, limit: usize, urgency: Urgency) -> bool {
        let mut domains = self.0.lock();
        let domain = domains.entry(domain.into()).or_default();
        domain.limit = limit;
        let place = domain.waiting.iter().position(|name| name == machine);
        if domain.holders.contains(machine) || domain.holders.len() < limit {
            place.and_then(|place| domain.waiting.remove(place));
            domain.holders.insert(machine.into());
            return true;
        }
        match (place, urgency) {
            (Some(_), _) => {}
            (None, Urgency::First) => domain.waiting.push_front(machine.into()),
            (None, Urgency::InTurn) => domain.waiting.push_back(machine.into()),
        }
        false
    }

    /// Passes the machine's slot on, and gives the machines that now hold one and must be woken.
    /// `exists` keeps a slot from staying with a machine that will have no further reconcile.
    pub fn release(&self, machine: &str, exists: impl Fn(&str) -> bool) -> Vec<String> {
        let mut admitted = Vec::new();
        self.0.lock().retain(|_, domain| {
            domain.holders.retain(|name| name != machine && exists(name));
            while domain.holders.len() < domain.limit
                && let Some(next) = domain.waiting.pop_front()
            {
                if exists(&next) {
                    domain.holders.insert(next.clone());
                    admitted.push(next);
                }
            }
            !domain.holders.is_empty()
        });
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::Urgency::*;
    use super::*;

    #[test]
    fn a_slot_passes_to_the_most_urgent_machine_that_still_exists() {
        let slots = Slots::default();
        let taken = [("a", InTurn), ("gone", InTurn), ("c", InTurn), ("d", First)]
            .map(|(name, urgency)| slots.take("one", name, 1, urgency));
        assert_eq!(taken, [true, false, false, false]);
        assert!(slots.take("two", "e", 1, InTurn));

        let exists = |name: &str| name != "gone";
        assert_eq!(slots.release("c", exists), [""; 0]);
        assert_eq!(slots.release("a", exists), ["d"]);
        assert!(!slots.take("one", "late", 1, InTurn) && slots.take("one", "d", 1, First));
        assert_eq!(slots.release("d", exists), ["c"]);
    }
}
