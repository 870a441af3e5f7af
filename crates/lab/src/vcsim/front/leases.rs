//! Exports, which vcsim lacks, and what a real import's lease says and does.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{Front, elements, field, in_session_of, method, reply};
use crate::http::{Request, Response};

const EXPORT: &str = "export-front-";

#[derive(Default)]
pub struct Leases {
    /// What every export offers, by the end of its key.
    pub offered: BTreeMap<String, Vec<u8>>,
    /// Those that are neither completed nor aborted.
    pub open: BTreeSet<String>,
    pub awaits_renewal: bool,
    exports: usize,
    /// By lease: the ends of its disks' keys, in their order, and its VM once that is known.
    imports: BTreeMap<String, (Vec<String>, String)>,
}

/// Such as `ParaVirtualSCSIController0:1`, for each disk of an import's spec.
fn disk_keys(spec: &str) -> Vec<String> {
    let devices = elements(spec, "device");
    let key = |disk: &&str| {
        let controller =
            devices.iter().find(|it| field(it, "key") == field(disk, "controllerKey"))?;
        let kind = controller.split('"').nth(1)?;
        Some(format!("{kind}{}:{}", field(controller, "busNumber"), field(disk, "unitNumber")))
    };
    devices.iter().filter(|it| it.contains(r#"type="VirtualDisk""#)).filter_map(key).collect()
}

impl Leases {
    pub fn download(&self, request: &Request) -> Option<Response> {
        let name = request.target.strip_prefix("/nfc/export/")?.trim_end_matches(".nvram");
        let body = self.offered.get(name)?.clone();
        Some(Response { status: 200, reason: "OK".into(), body, ..Response::default() })
    }

    /// For the calls about an export.
    pub fn answer(&mut self, method: &str, body: &str) -> Option<Response> {
        if ["ExportSnapshot", "ExportVm"].contains(&method) {
            self.exports += 1;
            let id = format!("{EXPORT}{}", self.exports);
            self.open.insert(id.clone());
            return Some(reply(
                method,
                &format!(r#"<returnval type="HttpNfcLease">{id}</returnval>"#),
            ));
        }
        if ["HttpNfcLeaseComplete", "HttpNfcLeaseAbort"].contains(&method) {
            self.open.remove(field(body, "_this"));
        }
        if field(body, "_this").starts_with(EXPORT) {
            return Some(reply(method, ""));
        }
        let id = Some(field(body, "obj")).filter(|id| id.starts_with(EXPORT))?;
        let entries = String::from_iter(self.offered.keys().map(|key| {
            let suffix = if key == "nvram" { ".nvram" } else { "" };
            format!("<deviceUrl><key>/vm-1/{key}</key><url>https://*/nfc/export/{key}{suffix}</url></deviceUrl>")
        }));
        let properties = format!(
            "<propSet><name>state</name><val>ready</val></propSet><propSet><name>info</name><val>{entries}</val></propSet>"
        );
        Some(reply(
            method,
            &format!(
                r#"<returnval><objects><obj type="HttpNfcLease">{id}</obj>{properties}</objects></returnval>"#
            ),
        ))
    }

    /// vcsim's keys name no controller. An OVF's import goes by other keys, and is left as it is.
    pub fn rewrite(&mut self, method: &str, body: &str, answer: &str) -> Option<String> {
        if method == "ImportVApp" && body.contains("<instanceUuid>") {
            let id = field(answer, "returnval");
            self.open.insert(id.into());
            self.imports.insert(id.into(), (disk_keys(body), String::new()));
        }
        let (keys, vm) = self.imports.get_mut(field(body, "obj"))?;
        *vm = field(answer, "entity").into();
        let rename = |answer: String, (entry, key): (&str, &String)| {
            answer.replace(entry, &entry.replacen(field(entry, "key"), &format!("/{vm}/{key}"), 1))
        };
        Some(elements(answer, "deviceUrl").into_iter().zip(&*keys).fold(answer.into(), rename))
    }
}

impl Front {
    /// vCenter removes the VM of an import that is aborted.
    pub(super) fn undo_import(&self, request: &Request, body: &str) -> Result<()> {
        let import = self.state.0.lock().leases.imports.get(field(body, "_this")).cloned();
        if let Some((_, vm)) = import.filter(|_| method(request) == "HttpNfcLeaseAbort") {
            let this = format!(r#"<_this type="VirtualMachine">{vm}</_this>"#);
            self.upstream.send(in_session_of(request, "Destroy_Task", &this))?;
        }
        Ok(())
    }

    /// Every export from now on has this file. `key` is `nvram`, or such as `VirtualLsiLogicController0:0`.
    pub fn offer_for_export(&self, key: &str, content: Vec<u8>) {
        self.state.0.lock().leases.offered.insert(key.into(), content);
    }

    /// The next download begins only once its lease has been renewed.
    pub fn hold_export_until_renewed(&self) {
        self.state.0.lock().leases.awaits_renewal = true;
    }

    pub fn open_leases(&self) -> usize {
        self.state.0.lock().leases.open.len()
    }
}
