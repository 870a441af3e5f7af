//! Counts, for each selector, the matching VMs in each place. The counts are updated as VMs come
//! and go, so that no placement has to look at every VM.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;

use banlieue_api::common::Labels;
use banlieue_api::selector::Selector;
use banlieue_api::vm::AffinityMode;

use crate::VmInfo;
use crate::ledger::PlaceId;

/// A count for each key. Keys whose count is 0 are removed.
pub type Counts<K = PlaceId> = HashMap<K, u32>;

pub fn count_up<K: Eq + Hash>(counts: &mut Counts<K>, key: K) {
    *counts.entry(key).or_default() += 1;
}

pub fn count_down<K: Eq + Hash>(counts: &mut Counts<K>, key: &K) {
    match counts.get_mut(key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => drop(counts.remove(key)),
    }
}

/// A hash of one label. It only narrows a search, so the selector is still checked afterwards.
type LabelKey = u64;

fn keys(labels: &Labels) -> impl Iterator<Item = LabelKey> {
    labels.iter().map(|label| BuildHasherDefault::<DefaultHasher>::default().hash_one(label))
}

#[derive(Default)]
pub struct Groups {
    members: HashMap<Arc<str>, (PlaceId, Arc<VmInfo>)>,
    by_label: HashMap<LabelKey, HashSet<Arc<str>>>,
    groups: HashMap<Arc<Selector>, Group>,
    /// Each selector, indexed by one label that it requires, so that a VM is tested only against
    /// selectors that could match it.
    by_index_label: HashMap<Option<LabelKey>, Vec<Arc<Selector>>>,
}

struct Group {
    index_label: Option<LabelKey>,
    /// How many rules have the selector.
    rules: usize,
    matched: Counts,
    /// The VMs whose anti-affinity has this selector, by topology key and mode.
    avoiding: HashMap<(String, AffinityMode), Counts>,
}

impl Groups {
    pub fn insert(&mut self, id: &str, place: PlaceId, vm_info: &Arc<VmInfo>) {
        vm_info.selectors().for_each(|selector| self.add_rule(selector));
        self.each_counter(vm_info, |counts| count_up(counts, place));
        let id = Arc::<str>::from(id);
        for key in keys(&vm_info.labels) {
            self.by_label.entry(key).or_default().insert(id.clone());
        }
        self.members.insert(id, (place, vm_info.clone()));
    }

    pub fn remove(&mut self, id: &str) {
        let Some((place, vm_info)) = self.members.remove(id) else { return };
        for key in keys(&vm_info.labels) {
            if self.by_label.get_mut(&key).is_some_and(|ids| ids.remove(id) && ids.is_empty()) {
                self.by_label.remove(&key);
            }
        }
        self.each_counter(&vm_info, |counts| count_down(counts, &place));
        vm_info.selectors().for_each(|selector| self.remove_rule(selector));
    }

    /// Where the VMs are that `selector` matches.
    pub fn matched_by(&self, selector: &Selector) -> Cow<'_, Counts> {
        match self.groups.get(selector) {
            Some(group) => Cow::Borrowed(&group.matched),
            None => Cow::Owned(self.search(selector)),
        }
    }

    /// Where the VMs are whose anti-affinity matches `labels`, with the rule's key and mode.
    pub fn avoiding<'a>(
        &'a self,
        labels: &'a Labels,
    ) -> impl Iterator<Item = (&'a (String, AffinityMode), &'a Counts)> {
        let groups =
            matching(&self.by_index_label, labels).filter_map(|selector| self.groups.get(selector));
        groups.flat_map(|group| &group.avoiding)
    }

    /// Applies `count` to every counter that includes `vm_info`.
    fn each_counter(&mut self, vm_info: &VmInfo, count: impl Fn(&mut Counts)) {
        for selector in matching(&self.by_index_label, &vm_info.labels) {
            self.groups.get_mut(selector).into_iter().for_each(|group| count(&mut group.matched));
        }
        for rule in &vm_info.rules.anti_affinity {
            if let Some(group) = self.groups.get_mut(&rule.label_selector) {
                count(group.avoiding.entry((rule.topology_key.clone(), rule.mode)).or_default());
            }
        }
    }

    fn search(&self, selector: &Selector) -> Counts {
        let with_label = keys(&selector.match_labels).map(|key| self.by_label.get(&key));
        let possible: Vec<_> = match with_label.min_by_key(|ids| ids.map_or(0, HashSet::len)) {
            Some(ids) => ids.into_iter().flatten().filter_map(|id| self.members.get(id)).collect(),
            None => self.members.values().collect(),
        };
        let mut counts = Counts::new();
        let matched = possible.into_iter().filter(|(_, vm_info)| selector.matches(&vm_info.labels));
        matched.for_each(|(place, _)| count_up(&mut counts, *place));
        counts
    }

    fn add_rule(&mut self, selector: &Selector) {
        if let Some(group) = self.groups.get_mut(selector) {
            group.rules += 1;
            return;
        }
        let selectors_under =
            |key: &LabelKey| self.by_index_label.get(&Some(*key)).map_or(0, Vec::len);
        let index_label = keys(&selector.match_labels).min_by_key(selectors_under);
        let group = Group {
            index_label,
            rules: 1,
            matched: self.search(selector),
            avoiding: HashMap::new(),
        };
        let selector = Arc::new(selector.clone());
        self.by_index_label.entry(index_label).or_default().push(selector.clone());
        self.groups.insert(selector, group);
    }

    fn remove_rule(&mut self, selector: &Selector) {
        let Some(group) = self.groups.get_mut(selector) else { return };
        group.rules -= 1;
        if group.rules == 0 {
            let index_label = group.index_label;
            self.groups.remove(selector);
            let indexed = self.by_index_label.entry(index_label).or_default();
            indexed.retain(|other| **other != *selector);
            if indexed.is_empty() {
                self.by_index_label.remove(&index_label);
            }
        }
    }
}

fn matching<'a>(
    by_index_label: &'a HashMap<Option<LabelKey>, Vec<Arc<Selector>>>,
    labels: &'a Labels,
) -> impl Iterator<Item = &'a Selector> {
    let indexes = keys(labels).map(Some).chain([None]);
    let possible = indexes.filter_map(|index_label| by_index_label.get(&index_label)).flatten();
    possible.map(Arc::as_ref).filter(|selector| selector.matches(labels))
}
