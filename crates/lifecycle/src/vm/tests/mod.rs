//! Each test is a table: an edit of one small cluster, and the decision that must follow from it.

mod deletion;
mod migration;
mod placement;

use std::sync::Arc;

use banlieue_api::blueprint::Machine;
use banlieue_api::class::VMClass;
use banlieue_api::condition::Problem;
use banlieue_api::identity::Identity;
use banlieue_api::image::VMImage;
use banlieue_api::infrastructure::libvirt::LibvirtMachine;
use banlieue_api::names::{annotation, finalizer};
use banlieue_api::provider::Provider;
use banlieue_api::provider_class::ProviderClass;
use banlieue_api::snapshot::VirtualMachineSnapshot;
use banlieue_api::vm::VirtualMachine;
use banlieue_api::volume::VMVolume;
use banlieue_scheduler::{ClusterState, ProviderInfo};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::*;

const NOW: &str = "2026-01-01T12:00:00Z";
const LONG_AGO: &str = "2026-01-01T00:00:00Z";

/// The VM `db`, its machine, and the Providers `a` and `b`, each of which fits it.
#[derive(Clone)]
struct World {
    vm: Value,
    machine: Value,
    providers: [Value; 2],
    is_uninstalling: bool,
    saw_deletion: bool,
    is_namespace_terminating: bool,
}

/// The name of a case, its edit, and the summary of the expected decision.
type Case = (&'static str, fn(&mut World), &'static str);

fn check(base: &World, cases: &[Case]) {
    for (name, edit, expected) in cases {
        let mut world = base.clone();
        edit(&mut world);
        assert_eq!(world.summary(), *expected, "{name}");
    }
}

fn ready(status: &str) -> Value {
    json!([{"type": "Ready", "status": status, "reason": "Any", "message": "", "lastTransitionTime": LONG_AGO}])
}

fn another_id() -> Value {
    json!(Identity::issue("team", "db").id)
}

impl World {
    fn new() -> Self {
        let provider = |name: &str| {
            json!({
                "metadata": {"namespace": "team", "name": name, "labels": {"site": name}, "creationTimestamp": LONG_AGO},
                "spec": {
                    "providerClassRef": {"name": "libvirt"},
                    "connection": {"endpoint": "qemu:///system"},
                    "capabilities": {
                        "storageClasses": [{"name": "gold", "target": {"pool": "p"}}],
                        "networkClasses": [{"name": "lan", "target": {"network": "n"}}],
                    },
                },
                "status": {"failureDomains": [{
                    "name": name,
                    "labels": {"name": name},
                    "attributes": {"availableStorageClasses": ["gold"], "availableNetworkClasses": ["lan"]},
                }]},
            })
        };
        Self {
            vm: json!({
                "metadata": {"namespace": "team", "name": "db", "uid": "uid", "annotations": {}},
                "spec": {"classRef": {"name": "small"}, "imageRef": {"name": "debian"}},
            }),
            machine: Value::Null,
            providers: ["a", "b"].map(provider),
            is_uninstalling: false,
            saw_deletion: true,
            is_namespace_terminating: false,
        }
    }

    /// Placed on `a`, with a machine that its provider has not touched.
    fn placed() -> Self {
        Self::new().applied()
    }

    fn running() -> Self {
        let mut world = Self::placed();
        world.machine["spec"]["providerID"] = json!("libvirt://a/1");
        *world.on_machine(annotation::INTENT) = json!("a/1");
        world.machine["status"] = json!({"state": "Ready", "conditions": ready("True"), "initialization": {"provisioned": true}});
        world.applied()
    }

    /// The world after the record and the machine that are decided on have been written.
    fn applied(mut self) -> Self {
        let record = self.decision().record().unwrap().clone();
        for (key, value) in record.patch(&self.observe().vm) {
            *self.on_vm(&key) = value;
        }
        self.vm["metadata"]["finalizers"] = json!([finalizer::VIRTUAL_MACHINE]);
        let seen = self.observe();
        let binding = record.binding.unwrap();
        let desired = desired_machine(&seen, &binding, None, &mut Findings::default()).unwrap();
        let mut machine = json!(LibvirtMachine::from_blueprint(&desired.blueprint).unwrap());
        machine["metadata"] = json!(desired.meta);
        machine["status"] = self.machine["status"].clone();
        Self { machine, ..self }
    }

    fn on_vm(&mut self, key: &str) -> &mut Value {
        &mut self.vm["metadata"]["annotations"][key]
    }

    fn on_machine(&mut self, key: &str) -> &mut Value {
        &mut self.machine["metadata"]["annotations"][key]
    }

    fn authorize(&mut self, key: &str) {
        *self.on_machine(key) = self.on_machine(annotation::MACHINE_ID).clone();
    }

    fn report(&mut self, state: &str) {
        self.machine["status"]["state"] = json!(state);
        self.machine["status"]["conditions"] = ready("False");
    }

    fn select(&mut self, provider_info: &str) {
        self.vm["spec"]["placement"] =
            json!({"providerSelector": {"matchLabels": {"site": provider_info}}});
    }

    fn observe(&self) -> Observation<'_> {
        let fresh =
            FreshIds { identity: Identity::issue("team", "db"), migration: "0123456789".into() };
        let now: Timestamp = NOW.parse().unwrap();
        let mut seen = Observation::new(self, Arc::new(parse(&self.vm)), now, fresh);
        seen.is_namespace_terminating = self.is_namespace_terminating;
        seen
    }

    /// The decision, and what was asked of the API server for it.
    fn decide(&self) -> (Decision, Vec<Query>) {
        let mut seen = self.observe();
        let mut queries = Vec::new();
        loop {
            let query = match decide(&seen, self) {
                Ok(decision) => return (decision, queries),
                Err(query) => query,
            };
            queries.push(query);
            match query {
                Query::Uninstalling => seen.is_uninstalling = Some(self.is_uninstalling),
                Query::Machine => seen.is_machine_live = true,
                Query::SshKeys => seen.ssh_keys = SshKeys::AssumedUnchanged,
                Query::UserData => {
                    let missing = banlieue_api::user_data::from_object("Secret", None, None);
                    seen.user_data = UserData::Unusable(missing.unwrap_err());
                }
            }
        }
    }

    fn decision(&self) -> Decision {
        self.decide().0
    }

    /// The actions and the outcome in a few words, such as `record(a) machine -> converged`.
    fn summary(&self) -> String {
        let decision = self.decision();
        let actions = decision.actions.iter().filter_map(|action| {
            Some(match action {
                Action::WriteRecord(record) => format!("record({})", describe(record)),
                Action::AuthorizeDeletion(it, _) if it.retains() => "RETAIN".into(),
                Action::AuthorizeDeletion(..) => "DESTROY".into(),
                Action::ReleaseAddresses { lives_on: true, .. } => "keep-addresses".into(),
                Action::ReleaseAddresses { .. } => "free-addresses".into(),
                Action::RemoveFinalizer => "unfinalize".into(),
                Action::ApplyMachine(_) => "machine".into(),
                Action::RecreateMachine { .. } => "recreate".into(),
                Action::AnnotateMachine(..) => "annotate".into(),
                Action::ReportLeftBehind => "left-behind".into(),
                Action::Annotate(..) | Action::CreateJob(_) => "hook".into(),
                Action::DisownMachine => "disown".into(),
                Action::DeleteMachine => "delete".into(),
                Action::TakeSnapshot { .. } => "snapshot".into(),
                Action::DeleteSnapshot(_) => "delete-snapshot".into(),
                Action::WriteMigration(_)
                | Action::CreateMigration { .. }
                | Action::WriteVolumeRecord(..)
                | Action::DropMachine => "migration".into(),
                Action::AnnounceRescheduling(_)
                | Action::Warn(_)
                | Action::ClaimAddresses(_)
                | Action::CheckAddresses => {
                    return None;
                }
            })
        });
        let blocked = decision.findings.migration_blocked.as_ref().map(MigrationBlocked::problem);
        let outcome = match decision.outcome.problem().or(blocked) {
            Some(problem) => problem.reason.as_str().into(),
            None => format!("{:?}", decision.outcome),
        };
        Vec::from_iter(actions.chain([format!("-> {outcome}")])).join(" ")
    }
}

fn describe(record: &Record) -> String {
    let Some(binding) = &record.binding else { return "unplaced".into() };
    let mut text = binding.placement.failure_domain.clone();
    if let Some(migration) = &binding.moving {
        text += &format!(" to {}", migration.to.failure_domain);
        text += if migration.cancelled { ", cancelled" } else { "" };
    }
    text += if record.is_refused() { ", refused" } else { "" };
    text += if record.deletion_passed_to.is_some() { ", passed on" } else { "" };
    text
}

/// An annotation that is null counts as removed, as in a merge patch.
fn parse<K: serde::de::DeserializeOwned>(object: &Value) -> K {
    let mut object = object.clone();
    if let Some(annotations) = object["metadata"]["annotations"].as_object_mut() {
        annotations.retain(|_, value| !value.is_null());
    }
    from_value(object).unwrap()
}

impl Catalog for World {
    fn job(&self, _: &str, _: &str) -> Option<Arc<k8s_openapi::api::batch::v1::Job>> {
        None
    }

    fn class(&self, name: &str) -> Option<Arc<VMClass>> {
        let class = json!({"metadata": {"name": name}, "spec": {
            "hardware": {"cpus": 1, "memoryMiB": 128, "disks": [{"name": "os", "sizeGiB": 1, "storageClass": "gold"}]},
            "network": {"interfaces": [{"name": "eth0", "networkClass": "lan", "ipam": {}}]},
        }});
        (name == "small").then(|| Arc::new(parse(&class)))
    }

    fn image(&self, name: &str) -> Option<Arc<VMImage>> {
        let row = |name| json!({"providerName": name, "providerNamespace": "team", "ready": true});
        Some(Arc::new(parse(&json!({
            "metadata": {"name": name},
            "spec": {
                "osFamily": "linux", "osDistribution": "debian", "osVersion": "12", "architecture": "amd64",
                "sources": [{"providerClass": "libvirt", "kind": "BackingFile", "ref": "d"}],
            },
            "status": {"perProvider": [row("a"), row("b")]},
        }))))
    }

    fn provider_class(&self, _: &str) -> Option<Arc<ProviderClass>> {
        None
    }

    fn provider(&self, (namespace, name): (&str, &str)) -> Option<Arc<Provider>> {
        self.providers(namespace).into_iter().find(|it| it.metadata.name.as_deref() == Some(name))
    }

    fn providers(&self, _: &str) -> Vec<Arc<Provider>> {
        self.providers.iter().filter(|it| !it.is_null()).map(|it| Arc::new(parse(it))).collect()
    }

    fn volume(&self, _: &str, _: &str) -> Option<Arc<VMVolume>> {
        None
    }

    fn backup(&self, _: &str, _: &str) -> Option<Arc<banlieue_api::backup::VirtualMachineBackup>> {
        None
    }

    fn snapshot(&self, _: &str, _: &str) -> Option<Arc<VirtualMachineSnapshot>> {
        None
    }

    fn vm(&self, _: &str, _: &str) -> Option<Arc<VirtualMachine>> {
        None
    }

    fn snapshots(&self, _: &str, _: &str) -> Vec<Arc<VirtualMachineSnapshot>> {
        Vec::new()
    }

    fn backups(&self, _: &str, _: &str) -> Vec<Arc<banlieue_api::backup::VirtualMachineBackup>> {
        Vec::new()
    }

    fn migrations(
        &self,
        _: &str,
        _: &str,
    ) -> Vec<Arc<banlieue_api::migration::VirtualMachineMigration>> {
        Vec::new()
    }

    fn machine(&self, _: &str, _: &str) -> Option<MachineView> {
        (!self.machine.is_null()).then(|| MachineView::of(&parse::<LibvirtMachine>(&self.machine)))
    }

    fn saw_deletion_cascade(&self, _: &VirtualMachine) -> bool {
        self.saw_deletion
    }

    fn started_at(&self) -> k8s_openapi::jiff::Timestamp {
        Default::default()
    }

    fn kind(&self, _: &str) -> Result<MachineKind, Problem> {
        Ok(MachineKind::of::<LibvirtMachine>())
    }
}

impl Scheduler for World {
    fn reserve(
        &self,
        _: &Observation<'_>,
        decide: impl FnOnce(&SchedulerState<'_>) -> Decision,
    ) -> Decision {
        let mut cluster_state = ClusterState::default();
        let provider_info = |provider| ProviderInfo { provider, backend: "libvirt".into() };
        cluster_state.set_provider_infos(
            self.providers("team").into_iter().map(provider_info).collect(),
            Vec::new(),
        );
        let mut namespace = banlieue_scheduler::Namespace::default();
        namespace.tenant.namespace = "team".into();
        decide(&SchedulerState {
            view: &cluster_state.view(&namespace),
            reserved: None,
            unusable_providers: &[],
        })
    }
}
