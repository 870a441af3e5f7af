//! The fixture for Proxmox VE's simulator.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use banlieue_lab::http::Request;
use banlieue_lab::kubectl::text;
use banlieue_lab::process::poll;
use serde_json::Value;

use super::recording::{self, Api, Calls, Session};
use super::{Facts, Renames, Upgradable};
use crate::conformance::SeenVm;
use crate::proxmox::{Proxmox, SharedStorage};

fn get(session: &Session, path: &str) -> Result<Value> {
    let response = session.send("GET", &format!("/api2/json{path}"), "", Vec::new())?;
    Ok(serde_json::from_slice::<Value>(&response.body)?["data"].take())
}

/// The guest's node and its configuration.
fn find(session: &Session, vmid: &str) -> Result<(String, Value)> {
    let rows = get(session, "/cluster/resources?type=vm")?;
    let number = vmid.parse::<u64>()?;
    let row = rows.as_array().into_iter().flatten().find(|row| row["vmid"] == number);
    let node = text(&row.context("no such guest")?["node"]);
    Ok((node.clone(), get(session, &format!("/nodes/{node}/qemu/{vmid}/config"))?))
}

/// A volume's mark is in the same notes, and names an installation too.
fn split_notes(config: &Value) -> (String, String) {
    let notes = text(&config["description"]);
    let (volumes, rest): (Vec<_>, Vec<_>) =
        notes.lines().partition(|line| line.contains("banlieue-mark-"));
    (volumes.concat(), rest.concat())
}

impl Api for Proxmox<SharedStorage> {
    const PATH: &str = "";

    fn log_in(&self) -> Result<Session> {
        let (mut session, login) = Session::open(self)?;
        let token =
            format!("PVEAPIToken={}={}", text(&login["username"]), text(&login["tokenValue"]));
        session.headers.set("Authorization", token);
        Ok(session)
    }

    fn is_change(request: &Request) -> bool {
        request.method != "GET" && !request.target.contains("/agent")
    }

    fn unguarded(body: &str) -> String {
        Vec::from_iter(body.split('&').filter(|pair| !pair.starts_with("digest="))).join("&")
    }

    fn finish(session: &Session, reply: &str) -> Result<Option<String>> {
        let upid = text(&serde_json::from_str::<Value>(reply)?["data"]);
        if let ["UPID", node, ..] = upid.split(':').collect::<Vec<_>>()[..] {
            let task = poll(|| {
                let task = get(session, &format!("/nodes/{node}/tasks/{upid}/status"))?;
                Some(task).filter(|task| task["status"] == "stopped").context("still running")
            })?;
            ensure!(task["exitstatus"] == "OK", "{task}");
        }
        Ok(None)
    }
}

impl Upgradable for Proxmox<SharedStorage> {
    fn record(&self, calls: &Calls) -> Result<Value> {
        recording::record(self, calls)
    }

    fn save(&self, calls: &Calls, folder: &Path) -> Result<()> {
        recording::save(calls, folder)
    }

    fn load(&self, folder: &Path) -> Result<Renames> {
        recording::replay(self, folder)
    }

    fn inspect(&self, vm: &SeenVm) -> Result<Facts> {
        let session = self.log_in()?;
        let (node, config) = find(&session, &vm.id)?;
        let tasks = get(&session, &format!("/nodes/{node}/tasks?source=all&vmid={}", vm.id))?;
        let starts = tasks
            .as_array()
            .into_iter()
            .flatten()
            .filter(|task| ["qmstart", "qmreboot", "qmreset"].contains(&&*text(&task["type"])));
        // The time of the seed's file is among the backend's files.
        let drives = config.as_object().into_iter().flatten().map(|(_, value)| text(value));
        Ok(Facts {
            boot: starts.map(|task| text(&task["upid"])).collect(),
            user_data: drives
                .filter(|it| it.contains(":iso/") && it.contains("media=cdrom"))
                .collect(),
            mark: split_notes(&config).1,
        })
    }

    fn other_marks(&self, holder: &SeenVm, row: &Value) -> Result<[String; 2]> {
        let session = self.log_in()?;
        let template = find(&session, &text(&row["resolvedRef"]))?.1;
        Ok([split_notes(&find(&session, &holder.id)?.1).0, text(&template["description"])])
    }
}
