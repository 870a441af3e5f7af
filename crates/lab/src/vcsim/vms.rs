//! Corrects what vcsim says of templates and of VMs that were cloned.

use std::collections::HashSet;

use super::text::{elements, field};

#[derive(Default)]
pub struct Vms {
    /// VMs that were made templates, which vcsim's watch never shows.
    templates: Vec<String>,
    /// VMs that were cloned. On vcsim, the disk of each names the file of its latest clone.
    originals: HashSet<String>,
}

impl Vms {
    pub fn note(&mut self, method: &str, body: &str) {
        self.templates.extend((method == "MarkAsTemplate").then(|| field(body, "_this").into()));
        self.originals.extend((method == "CloneVM_Task").then(|| field(body, "_this").into()));
    }

    /// With each later change to one.
    pub fn announce_templates(&self, answer: String) -> String {
        let change = r#"<changeSet><name>config.template</name><op>assign</op><val xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:type="xsd:boolean">true</val></changeSet>"#;
        self.templates.iter().fold(answer, |answer, vm| {
            answer.replace(
                &format!(">{vm}</obj><changeSet>"),
                &format!(">{vm}</obj>{change}<changeSet>"),
            )
        })
    }

    /// Among a datastore's VMs, they would seem to use their clones' disks.
    pub fn without_originals(&self, answer: &str) -> String {
        const TAG: &str = "ManagedObjectReference";
        let originals =
            elements(answer, TAG).into_iter().filter(|vm| self.originals.contains(field(vm, TAG)));
        originals.fold(answer.into(), |answer, vm| answer.replace(vm, ""))
    }

    pub fn without_disks_of_originals(&self, answer: String) -> String {
        let updates = elements(&answer, "objectSet").into_iter();
        let originals = updates.filter(|update| self.originals.contains(field(update, "obj")));
        let changes = originals.flat_map(|update| {
            let all = elements(update, "changeSet").into_iter();
            let devices = all.filter(|change| change.contains(">config.hardware.device<"));
            devices.map(move |change| (update, update.replace(change, "")))
        });
        changes.fold(answer.clone(), |answer, (old, new)| answer.replace(old, &new))
    }
}
