//! Stands before vcsim and adds what a real vCenter does: tasks that run for a while or fail,
//! answers in pages, and logins that expire. It also checks the form of every request.

mod controls;
mod leases;
mod rest;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::{Condvar, Mutex};

use super::missing::{self, Disks};
use super::text::{elements, fault, field, in_session_of, method, reply};
use super::vms::Vms;
use super::{USER, check_request};
use crate::http::{Request, Response, Upstream};
use crate::proxy::Call;

const TICKET: &str = "52c8b3f1a7d94e60";
const UPDATES_PER_PAGE: usize = 5;
/// Tests count the watch's turns, and cannot wait for whole ones.
const WAIT_SECONDS: &str = "2";

#[derive(Clone)]
pub struct Front {
    upstream: Upstream,
    /// False before a real vCenter, which lacks nothing of reverts and disks.
    is_simulated: bool,
    state: Arc<(Mutex<State>, Condvar)>,
}

#[derive(Default)]
struct State {
    /// SOAP methods, and REST methods with their paths.
    calls: Vec<String>,
    violations: Vec<String>,
    /// The latest request of each SOAP method.
    latest: HashMap<String, Request>,
    disks: Disks,
    leases: leases::Leases,
    are_tags_down: bool,
    are_datastores_down: bool,
    datastore_down: Option<String>,
    /// Every vcsim has the same one.
    uuid: Option<String>,
    fails_upload: bool,
    /// Texts in vcsim's answers, each with the one to put in its place. An `AnswerVM` ends them.
    rewrites: Vec<(String, String)>,
    /// Texts in requests, each with what vcsim is given in its place.
    aliases: Vec<(String, String)>,
    /// The id of the datastore that Storage DRS recommends.
    advice: Option<String>,
    is_watch_stalled: bool,
    vms: Vms,
    rest: rest::Services,
    /// The fields of every VM's `guest.customizationInfo`.
    customization: String,
    /// Whether the datastores are vSAN, where disks and top-level directories are objects.
    is_vsan: bool,
    /// Where each went, and its content. vcsim keeps few of them.
    uploads: Vec<(String, Vec<u8>)>,
    /// Each for the next request that has this text in it.
    plans: Vec<(String, Plan)>,
    /// By their ids, which are `task-front-` and the index.
    tasks: Vec<Task>,
    /// The bodies of further pages, by the token or version that asks for each.
    pages: HashMap<String, String>,
    /// How many answers have been split into pages.
    series: usize,
}

enum Plan {
    Hold,
    /// The `fault` element's type, and its message.
    Fail(String, String),
    /// At once, with a fault of this type.
    Refuse(String),
    ExpireLogin,
}

enum Task {
    Held(Request),
    Failed(String, String),
    /// vcsim's own task.
    Released(String),
}

/// Keeps a task running, with no effect yet.
#[must_use = "the task runs until this is released"]
pub struct Hold(Front);

impl Front {
    pub fn new(upstream: Upstream, is_simulated: bool) -> Self {
        Self { upstream, is_simulated, state: Arc::default() }
    }

    pub fn classify(request: &Request) -> Call {
        match method(request).as_str() {
            "WaitForUpdatesEx" => Call::Poll,
            "SearchDatastore_Task" | "SearchDatastoreSubFolders_Task" => Call::Other,
            name if name.ends_with("_Task")
                || [
                    "AnswerVM",
                    "CreateFolder",
                    "HttpNfcLeaseComplete",
                    "ImportVApp",
                    "MakeDirectory",
                    "MarkAsTemplate",
                    "RegisterDisk",
                    "SetVStorageObjectControlFlags",
                    "ShutdownGuest",
                ]
                .contains(&name) =>
            {
                Call::Change
            }
            _ => Call::Other,
        }
    }

    pub fn answer(&self, mut request: Request) -> Result<Response> {
        if request.target == format!("/ticket/{TICKET}") {
            return Ok(Response::websocket(&request, |socket| socket.show_screen(None)));
        }
        let download = self.state.0.lock().leases.download(&request);
        if let Some(response) = download {
            if std::mem::take(&mut self.state.0.lock().leases.awaits_renewal) {
                self.await_next(&["HttpNfcLeaseProgress"])?;
            }
            return Ok(response);
        }
        if request.method == "PUT" || request.target.starts_with("/nfc/") {
            if std::mem::take(&mut self.state.0.lock().fails_upload) {
                return Ok(Response {
                    status: 500,
                    reason: "No space".into(),
                    ..Response::default()
                });
            }
            self.state.0.lock().uploads.push((request.target.clone(), request.body.clone()));
            return self.upstream.send(request);
        }
        let method = method(&request);
        let body = String::from_utf8(request.body.clone())?;
        let verdict =
            if request.target.starts_with("/rest") { Ok(()) } else { check_request(&body) };
        let mut state = self.state.0.lock();
        state.calls.push(method.clone());
        state.latest.insert(method.clone(), request.clone());
        state.vms.note(&method, &body);
        state.violations.extend(verdict.err().map(|error| error.to_string()));
        self.state.1.notify_all();
        if method == "WaitForUpdatesEx" {
            self.state.1.wait_while(&mut state, |state| state.is_watch_stalled);
        }
        if state.are_tags_down && request.target.contains("/tagging/") {
            return Ok(Response { status: 503, reason: "Down".into(), ..Response::default() });
        }
        if self.is_simulated
            && let Some(response) = state.answer_for_vcsim(&request, &method, &body)
        {
            return Ok(response);
        }
        let planned = state.plans.iter().position(|(marker, _)| body.contains(marker));
        let task = match planned.map(|index| state.plans.remove(index).1) {
            Some(Plan::Hold) => Some(Task::Held(request.clone())),
            Some(Plan::Fail(fault, message)) => Some(Task::Failed(fault, message)),
            Some(Plan::Refuse(kind)) => return Ok(fault(&kind, "")),
            Some(Plan::ExpireLogin) => {
                let this = r#"<_this type="SessionManager">SessionManager</_this>"#;
                self.upstream.send(in_session_of(&request, "Logout", this)).map(|_| None)?
            }
            None => None,
        };
        if let Some(task) = task {
            state.tasks.push(task);
            return Ok(reply(
                &method,
                &format!(
                    r#"<returnval type="Task">task-front-{}</returnval>"#,
                    state.tasks.len() - 1
                ),
            ));
        }
        if let Some(id) = state.advice.as_ref().filter(|_| method == "RecommendDatastores") {
            let action =
                format!(r#"<action><destination type="Datastore">{id}</destination></action>"#);
            return Ok(reply(
                &method,
                &format!("<returnval><recommendations>{action}</recommendations></returnval>"),
            ));
        }
        if self.is_simulated && method == "AnswerVM" {
            state.rewrites.clear();
            return Ok(reply(&method, ""));
        }
        if self.is_simulated
            && let Some(response) =
                state.disks.answer(&method, &body).or_else(|| state.leases.answer(&method, &body))
        {
            return Ok(response);
        }
        if let Some(page) =
            ["token", "version"].iter().find_map(|name| state.pages.remove(field(&body, name)))
        {
            return Ok(reply(&method, &page));
        }
        let asked: Vec<_> =
            elements(&body, "obj").iter().map(|object| field(object, "obj")).collect();
        let body =
            match asked.iter().map(|id| state.task(id)).collect::<Option<Vec<_>>>().as_deref() {
                Some([Task::Released(real)]) => body.replace(asked[0], real),
                Some([_, ..]) => return Ok(reply(&method, &state.describe_tasks(&asked))),
                _ if field(&body, "maxWaitSeconds") == "0" => body.clone(),
                _ => body.replace(
                    &format!(">{}</maxWait", field(&body, "maxWaitSeconds")),
                    &format!(">{WAIT_SECONDS}</maxWait"),
                ),
            };
        let body = state.aliases.iter().fold(body, |body, (alias, real)| body.replace(alias, real));
        drop(state);

        if self.is_simulated && method == "RevertToSnapshot_Task" {
            missing::revert(&self.upstream, &request, field(&body, "_this"))?;
        }
        if self.is_simulated {
            self.undo_import(&request, &body)?;
        }
        request.body = body.clone().into();
        let mut response = self.upstream.send(request.clone())?;
        if self.is_simulated && method == "CreateSnapshot_Task" {
            missing::forget_snapshot_files(&self.upstream, &request, field(&body, "_this"))?;
        }
        let mut answer = String::from_utf8_lossy(&response.body).into_owned();
        let mut state = self.state.0.lock();
        for (old, new) in &state.rewrites {
            answer = answer.replace(old, new);
            response.body = answer.clone().into();
        }
        state.disks.note(&method, &body, &answer);
        if self.is_simulated
            && let Some(answer) = state.leases.rewrite(&method, &body, &answer)
        {
            response.body = answer.into();
        }
        if let Some(uuid) = state.uuid.as_ref().filter(|_| method == "RetrieveServiceContent") {
            response.body = answer.replace(field(&answer, "instanceUuid"), uuid).into();
        }
        if method == "WaitForUpdatesEx" {
            answer = state.vms.without_disks_of_originals(answer);
            for update in elements(&answer.clone(), "objectSet") {
                let is_named = state.datastore_down.iter().any(|name| update.contains(name));
                if is_named || state.are_datastores_down {
                    let down = update.replace("<accessible>true<", "<accessible>false<");
                    answer = answer.replace(update, &down);
                }
            }
            // vcsim's hosts have two threads, and yet start VMs of any size.
            for change in elements(&answer.clone(), "changeSet") {
                if field(change, "name") == "summary.hardware.numCpuThreads" {
                    answer = answer.replace(change, &change.replace(">2<", ">16<"));
                }
            }
            if state.is_vsan {
                answer = answer.replace("<type>OTHER<", "<type>vsan<");
            }
            // vcsim mounts each datastore on every host, and does not say so as vCenter would.
            answer = state.vms.announce_templates(answer).replace(
                "</accessible><type>",
                "</accessible><multipleHostAccess>true</multipleHostAccess><type>",
            );
            response.body = answer.clone().into();
        }
        if method == "WaitForUpdatesEx" && elements(&answer, "objectSet").len() > UPDATES_PER_PAGE {
            return Ok(reply(&method, &state.page_updates(&answer)));
        }
        if body.contains(">Datastore</type><pathSet>vm<") {
            response.body = state.vms.without_originals(&answer).into();
        }
        if body.contains(">recentTask<") {
            response.body = answer
                .replacen(
                    "</objects>",
                    &format!("{}</objects>", state.recent_tasks(field(&body, "obj"))),
                    1,
                )
                .into();
        }
        Ok(response)
    }
}

impl State {
    /// What vcsim does not know of.
    fn answer_for_vcsim(&self, request: &Request, method: &str, body: &str) -> Option<Response> {
        if body.contains(">guest.customizationInfo<") {
            // vCenter knows only the properties of the version that the client speaks.
            if request.headers.get("SOAPAction") < Some("urn:vim25/7.0.2") {
                return Some(fault("InvalidProperty", ""));
            }
            let property =
                format!("<name>guest.customizationInfo</name><val>{}</val>", self.customization);
            let object = elements(body, "obj").concat();
            return Some(reply(
                method,
                &format!(
                    "<returnval><objects>{object}<propSet>{property}</propSet></objects></returnval>"
                ),
            ));
        }
        let name = field(body, "name");
        match method {
            "DeleteDatastoreFile_Task"
                if self.is_vsan && (name.ends_with(".vmdk") || !name.contains('/')) =>
            {
                Some(fault("CannotDeleteFile", ""))
            }
            "ConvertNamespacePathToUuidPath" => {
                Some(reply(method, "<returnval>ds:///vmfs/volumes/vsan:52a1/5f3c-09</returnval>"))
            }
            // With no host, the ticket is for the server that gave it.
            "AcquireTicket" => {
                Some(reply(method, &format!("<returnval><ticket>{TICKET}</ticket></returnval>")))
            }
            "DeleteDirectory" => Some(reply(method, "")),
            _ => self.rest.answer(&request.target, body),
        }
    }

    /// `task-front-old` is one that ended long ago.
    fn task(&self, id: &str) -> Option<&Task> {
        static OLD: Task = Task::Failed(String::new(), String::new());
        match id.strip_prefix("task-front-")? {
            "old" => Some(&OLD),
            index => self.tasks.get(index.parse::<usize>().ok()?),
        }
    }

    fn recent_tasks(&self, object: &str) -> String {
        let is_on_it = |task: &Task| matches!(task, Task::Held(request) if field(&String::from_utf8_lossy(&request.body), "_this") == object);
        let Some(index) = self.tasks.iter().position(is_on_it) else { return String::new() };
        let ids = ["old".into(), index.to_string()].map(|id| {
            format!(
                r#"<ManagedObjectReference type="Task">task-front-{id}</ManagedObjectReference>"#
            )
        });
        format!(
            r#"<propSet><name>recentTask</name><val xsi:type="ArrayOfManagedObjectReference">{}</val></propSet>"#,
            ids.concat()
        )
    }

    /// Returns the first page, and keeps the others.
    fn chain(&mut self, count: usize, page: impl Fn(usize, Option<&str>) -> String) -> String {
        // Two providers may be given their first pages between the same two calls.
        self.series += 1;
        let series = self.series;
        let key = |index: usize| (index < count).then(|| format!("page-{series}-{index}"));
        self.pages.extend(
            (1..count)
                .filter_map(|index| Some((key(index)?, page(index, key(index + 1).as_deref())))),
        );
        page(0, key(1).as_deref())
    }

    fn describe_tasks(&mut self, ids: &[&str]) -> String {
        let infos: Vec<_> = ids.iter().map(|id| match self.task(id) {
            Some(Task::Held(request)) => {
                let what = if method(request) == "CloneVM_Task" { "clone" } else { "reconfigure" };
                format!("<descriptionId>VirtualMachine.{what}</descriptionId><state>running</state><progress>37</progress><reason><userName>{USER}</userName></reason>")
            }
            Some(Task::Failed(fault, message)) => {
                format!(r#"<state>error</state><error><fault xsi:type="{fault}"/><localizedMessage>{message}</localizedMessage></error>"#)
            }
            _ => "<state>success</state>".into(),
        }).collect();
        self.chain(ids.len(), |index, next| {
            let token = next.map(|key| format!("<token>{key}</token>")).unwrap_or_default();
            let id = ids[index];
            let info = &infos[index];
            format!(r#"<returnval>{token}<objects><obj type="Task">{id}</obj><propSet><name>info</name><val xsi:type="TaskInfo">{info}</val></propSet></objects></returnval>"#)
        })
    }

    fn page_updates(&mut self, answer: &str) -> String {
        let updates = elements(answer, "objectSet");
        let pages: Vec<_> = updates.chunks(UPDATES_PER_PAGE).collect();
        self.chain(pages.len(), |index, next| {
            let version = next.unwrap_or(field(answer, "version"));
            let updates = pages[index].concat();
            format!("<returnval><version>{version}</version><filterSet>{updates}</filterSet><truncated>{}</truncated></returnval>", next.is_some())
        })
    }
}
