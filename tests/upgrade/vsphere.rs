//! The fixture for vcsim.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use banlieue_lab::http::{Request, Response};
use banlieue_lab::kubectl::text;
use banlieue_lab::process::{poll, shell};
use banlieue_lab::proxy::Call;
use banlieue_lab::vcsim::{Front, method};
use serde_json::Value;

use super::recording::{self, Api, Calls, Session, body_of};
use super::{Facts, Renames, Upgradable};
use crate::conformance::SeenVm;
use crate::conformance::images::Importer;
use crate::vsphere::VSphere;

const VM: &str = "VirtualMachine";

/// The text that follows the tag in which `start` is first found.
fn text_after(xml: &str, start: &str) -> Option<String> {
    Some(xml.split_once(start)?.1.split_once('>')?.1.split('<').next()?.into())
}

fn call(session: &Session, name: &str, this: [&str; 2], arguments: &str) -> Result<Response> {
    let [kind, id] = this;
    let body = format!(
        r#"<Envelope xmlns="http://schemas.xmlsoap.org/soap/envelope/"><Body><{name} xmlns="urn:vim25"><_this type="{kind}">{id}</_this>{arguments}</{name}></Body></Envelope>"#
    );
    session.send("POST", "/sdk", "text/xml", body.into())
}

/// From the start of the element `val` on. Empty if the property is unset.
fn property(session: &Session, kind: &str, id: &str, path: &str) -> Result<String> {
    let specification = format!(
        r#"<specSet><propSet><type>{kind}</type><pathSet>{path}</pathSet></propSet><objectSet><obj type="{kind}">{id}</obj></objectSet></specSet><options/>"#
    );
    let collector = ["PropertyCollector", "propertyCollector"];
    let reply = body_of(&call(session, "RetrievePropertiesEx", collector, &specification)?);
    Ok(reply.find("<val").map(|start| reply[start..].into()).unwrap_or_default())
}

fn search(session: &Session, name: &str, arguments: &str) -> Result<String> {
    let reply = body_of(&call(session, name, ["SearchIndex", "SearchIndex"], arguments)?);
    text_after(&reply, "<returnval").with_context(|| format!("nothing is found by {arguments}"))
}

fn find(session: &Session, vm: &SeenVm) -> Result<String> {
    let rest = "<vmSearch>true</vmSearch><instanceUuid>true</instanceUuid>";
    search(session, "FindByUuid", &format!("<uuid>{}</uuid>{rest}", vm.id))
}

impl Api for VSphere {
    const PATH: &str = "/sdk";

    fn log_in(&self) -> Result<Session> {
        let (mut session, login) = Session::open(self)?;
        let [user, password] = ["username", "password"]
            .map(|key| text(&login[key]).replace('&', "&amp;").replace('<', "&lt;"));
        let arguments = format!("<userName>{user}</userName><password>{password}</password>");
        let reply = call(&session, "Login", ["SessionManager", "SessionManager"], &arguments)?;
        let cookie = reply.headers.get("set-cookie").and_then(|cookie| cookie.split(';').next());
        session.headers.set("Cookie", cookie.context("no cookie")?);
        Ok(session)
    }

    /// vcsim makes the VM of an OVA at once, and throws its disks away.
    fn is_change(request: &Request) -> bool {
        Front::classify(request) == Call::Change && method(request) != "HttpNfcLeaseComplete"
    }

    fn unguarded(body: &str) -> String {
        match text_after(body, "<changeVersion") {
            Some(version) => body.replace(&format!("<changeVersion>{version}</changeVersion>"), ""),
            None => body.into(),
        }
    }

    /// A datastore's id is the name of its temporary folder.
    fn localized(session: &Session, body: String) -> Result<String> {
        let datastore_in = |xml: &str| {
            xml.split(['<', '>']).find(|it| it.contains("govcsim-DC0-LocalDS_0-")).map(String::from)
        };
        let Some(recorded) = datastore_in(&body) else { return Ok(body) };
        let datacenter =
            search(session, "FindByInventoryPath", "<inventoryPath>DC0</inventoryPath>")?;
        let present = datastore_in(&property(session, "Datacenter", &datacenter, "datastore")?);
        Ok(body.replace(&recorded, &present.context("no datastore")?))
    }

    fn finish(session: &Session, reply: &str) -> Result<Option<String>> {
        let Some(id) = text_after(reply, "<returnval") else { return Ok(None) };
        if reply.contains(r#"type="HttpNfcLease""#) {
            return Ok(text_after(&property(session, "HttpNfcLease", &id, "info")?, "<entity "));
        }
        if !reply.contains(r#"type="Task""#) {
            return Ok(Some(id));
        }
        let info = poll(|| {
            let info = property(session, "Task", &id, "info")?;
            ensure!(info.contains(">success</state>") || info.contains(">error</state>"), "{info}");
            Ok(info)
        })?;
        ensure!(info.contains(">success</state>"), "{info}");
        Ok(text_after(&info, "<result ").filter(|made| !made.is_empty()))
    }
}

impl Upgradable for VSphere {
    fn base_image(&self, folder: &Path) -> Result<PathBuf> {
        self.image_file(folder)
    }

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
        let id = find(&session, vm)?;
        let options = property(&session, VM, &id, "config.extraConfig")?;
        // vcsim keeps every value that a key has had.
        let latest = |key: &str| {
            let (_, rest) = options.rsplit_once(&format!("<key>{key}</key>"))?;
            text_after(rest, "<value")
        };
        let boot = property(&session, VM, &id, "summary.runtime.bootTime")?;
        Ok(Facts {
            boot: text_after(&boot, "<val").unwrap_or_default(),
            user_data: latest("guestinfo.userdata").unwrap_or_default(),
            mark: latest("banlieue.machine.v1").unwrap_or_default(),
        })
    }

    fn other_marks(&self, holder: &SeenVm, row: &Value) -> Result<[String; 2]> {
        let session = self.log_in()?;
        let zone = &row["zones"][0];
        let datastores = property(&session, VM, &find(&session, holder)?, "datastore")?;
        let datastore = text_after(&datastores, r#" type="Datastore""#).context("no datastore")?;
        let folder =
            text_after(&property(&session, "Datastore", &datastore, "summary.url")?, "<val");
        let path =
            format!("DC0/vm/{}/{}", text(&zone["templateFolder"]), text(&zone["resolvedRef"]));
        let template = search(
            &session,
            "FindByInventoryPath",
            &format!("<inventoryPath>{path}</inventoryPath>"),
        )?;
        Ok([
            shell(&format!("ls {}/banlieue-volumes", folder.context("no folder")?))?,
            property(&session, VM, &template, "config.annotation")?,
        ])
    }
}
