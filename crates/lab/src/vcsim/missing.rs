//! What the API's reference promises of reverts and of First Class Disks, and vcsim leaves out.

use std::collections::BTreeMap;

use anyhow::Result;

use super::text::{elements, fault, field, in_session_of, reply};
use crate::http::{Request, Response, Upstream};

/// By id: each First Class Disk's URL, and whether it outlives a VM that is destroyed.
#[derive(Default)]
pub struct Disks(BTreeMap<String, (String, bool)>);

fn id_in(xml: &str) -> &str {
    let start = xml.split_once("<id><id>").map_or("", |(_, rest)| rest);
    start.split('<').next().unwrap_or_default()
}

impl Disks {
    pub fn kept(&self) -> Vec<String> {
        self.0.values().filter(|(_, is_kept)| *is_kept).map(|(url, _)| url.clone()).collect()
    }

    /// The answer, where vcsim has none or a wrong one.
    pub fn answer(&mut self, method: &str, body: &str) -> Option<Response> {
        match method {
            "RegisterDisk" => {
                let (id, _) = self.0.iter().find(|(_, (url, _))| url == field(body, "path"))?;
                Some(fault("AlreadyExists", &format!("<name>{id}</name>")))
            }
            "SetVStorageObjectControlFlags" => Some(match self.0.get_mut(id_in(body)) {
                Some((_, is_kept)) => {
                    *is_kept |= field(body, "controlFlags") == "keepAfterDeleteVm";
                    reply(method, "")
                }
                None => fault("NotFound", ""),
            }),
            "DeleteVStorageObject_Task" => self.0.remove(id_in(body)).and(None),
            _ => None,
        }
    }

    pub fn note(&mut self, method: &str, body: &str, answer: &str) {
        if method == "RegisterDisk" && !id_in(answer).is_empty() {
            self.0.insert(id_in(answer).into(), (field(body, "path").into(), false));
        }
    }
}

/// Gives the VM the snapshot's extraConfig. It also ends up off, as a snapshot without memory is.
pub fn revert(upstream: &Upstream, request: &Request, snapshot: &str) -> Result<()> {
    let call = |method, arguments: String| {
        anyhow::Ok(String::from_utf8(
            upstream.send(in_session_of(request, method, &arguments))?.body,
        )?)
    };
    let read = |path| {
        call(
            "RetrievePropertiesEx",
            format!(
                r#"<_this type="PropertyCollector">propertyCollector</_this><specSet><propSet><type>VirtualMachineSnapshot</type><pathSet>{path}</pathSet></propSet><objectSet><obj type="VirtualMachineSnapshot">{snapshot}</obj></objectSet></specSet><options/>"#
            ),
        )
    };
    let this = format!(r#"<_this type="VirtualMachine">{}</_this>"#, field(&read("vm")?, "val"));
    let options = read("config.extraConfig")?;
    let options = elements(&options, "OptionValue").into_iter().map(|option| {
        let [key, value] = ["key", "value"].map(|name| field(option, name));
        format!(r#"<extraConfig><key>{key}</key><value xsi:type="xsd:string">{value}</value></extraConfig>"#)
    });
    call("PowerOffVM_Task", this.clone())?;
    call("ReconfigVM_Task", format!("{this}<spec>{}</spec>", String::from_iter(options))).map(drop)
}

/// vcsim renumbers a VM's files when it removes a snapshot, and at the next removal deletes whichever
/// file has the snapshot's old number, which may be a disk. So it is made to forget those numbers.
pub fn forget_snapshot_files(upstream: &Upstream, request: &Request, vm: &str) -> Result<()> {
    let arguments = format!(
        r#"<_this type="VirtualMachine">{vm}</_this><spec><extraConfig><key>SET.layoutEx.snapshot</key></extraConfig></spec>"#
    );
    upstream.send(in_session_of(request, "ReconfigVM_Task", &arguments)).map(drop)
}
