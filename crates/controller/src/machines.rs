//! The machine kinds behind one interface, so that the reconcilers know no backend.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use banlieue_api::blueprint::{Blueprint, Machine};
use banlieue_api::common::TypedRef;
use banlieue_api::condition::ConditionType::{GuestReady, Ready};
use banlieue_api::condition::{Problem, Reason, Status};
use banlieue_api::identity::Identity;
use banlieue_api::infrastructure::machine::{FoundOn, MachineStatus};
use futures::future::try_join_all;

use banlieue_api::names::annotation;
use banlieue_api::ownership::{awaits_controller, is_made_by_controller};
use banlieue_api::pin::{Pin, Traces};
use banlieue_runtime::objects::{if_found, is_deleting};
use banlieue_runtime::{Cache, Change, Error, Role, Watch, key};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

/// How long a machine that was just created may be missing from the cache.
const CACHE_LAG: Duration = Duration::from_secs(10);

/// How many statuses are written at once.
const STATUS_WRITES: usize = 16;
/// The value of a pause annotation that the controller passed on, and so may take off again.
pub const PAUSED_BY_VM: &str = "VirtualMachine";

/// A machine of any kind.
#[derive(Clone)]
pub struct MachineView {
    pub backend: &'static str,
    pub meta: ObjectMeta,
    pub blueprint: Blueprint,
    pub status: MachineStatus,
    pub made_by_controller: bool,
    pub pin: Option<Pin>,
    pub traces: Traces,
    /// Whether it may destroy its VM, or give it up.
    pub doomed: bool,
    pub deleting: bool,
    pub as_owner: OwnerReference,
}

impl MachineView {
    pub fn pause(&self) -> Option<&str> {
        self.meta.annotations.as_ref()?.get(annotation::CLUSTER_API_PAUSED).map(String::as_str)
    }

    pub fn is_paused_by_vm(&self) -> bool {
        self.pause() == Some(PAUSED_BY_VM)
    }

    /// Whether its status speaks of its present spec.
    pub fn is_current(&self) -> bool {
        self.status.observed_generation == self.meta.generation
    }

    /// Whether its status says where the VM is, and no move could be changing that.
    pub fn is_at_rest(&self) -> bool {
        self.is_current() && self.blueprint.settings.move_to.is_none()
    }

    /// Whether the VM is migrating, or is not on the Provider that the machine names.
    pub fn is_between_places(&self) -> bool {
        self.blueprint.settings.move_to.is_some() || self.found_elsewhere().is_some()
    }

    /// The other Provider that the VM has been found on.
    pub fn found_elsewhere(&self) -> Option<&FoundOn> {
        let named = &self.blueprint.settings.provider_ref.name;
        self.status.found_on.as_ref().filter(|found| found.provider_name != *named)
    }

    pub fn annotation(&self, key: &str) -> Option<&String> {
        self.meta.annotations.as_ref()?.get(key)
    }

    pub fn of<M: Machine>(machine: &M) -> Self {
        Self {
            backend: M::BACKEND,
            meta: machine.meta().clone(),
            blueprint: machine.blueprint(),
            status: machine.report().0,
            made_by_controller: is_made_by_controller(machine),
            pin: Pin::of(machine),
            traces: Traces::of_machine(machine),
            doomed: Identity::of(machine).is_some_and(|identity| identity.is_doomed_by(machine)),
            deleting: is_deleting(machine),
            as_owner: machine.owner_ref(&()).unwrap_or_default(),
        }
    }
}

#[async_trait]
pub trait MachineKind: Send + Sync {
    fn backend(&self) -> &'static str;
    fn finalizer(&self) -> &'static str;
    fn changes_provider(&self) -> bool;
    fn backend_name(&self, namespace: &str, name: &str) -> String;
    fn reference(&self, namespace: &str, name: &str) -> TypedRef;
    fn cached(&self, namespace: &str, name: &str) -> Option<MachineView>;
    /// Whether a machine was just created, and the cache has yet to show it or has only just begun to.
    fn is_arriving(&self, namespace: &str, name: &str) -> bool;
    fn any_uses(&self, namespace: &str, provider: &str) -> bool;
    /// The blueprint as it would read back from a machine of this kind.
    fn normalise(&self, blueprint: &Blueprint) -> Result<Blueprint, Problem>;

    async fn synced(&self);
    async fn fetch(&self, namespace: &str, name: &str) -> Result<Option<MachineView>, Error>;
    /// Creates the machine, or replaces the version that `meta` names.
    async fn write(&self, meta: ObjectMeta, blueprint: &Blueprint) -> Result<MachineView, Error>;
    /// Merges annotations into this version of the machine.
    async fn annotate(&self, meta: &ObjectMeta, annotations: Value) -> Result<(), Error>;
    async fn delete(&self, meta: &ObjectMeta) -> Result<(), Error>;
    /// Says on each machine of a Provider that no provider looks after it.
    async fn report_unattended(
        &self,
        namespace: &str,
        provider: &str,
        problem: &Problem,
    ) -> Result<(), Error>;
}

pub struct Kind<M: Machine> {
    role: Role,
    cache: Cache<M>,
    arriving: Arc<Mutex<HashMap<ObjectRef<M>, Instant>>>,
}

impl<M: Machine> Kind<M> {
    pub fn watch(
        role: &Role,
        mut watch: Watch<M>,
        listener: impl Fn(&Change<'_, M>) + Send + Sync + 'static,
    ) -> Self {
        let arriving = Arc::<Mutex<HashMap<_, _>>>::default();
        let arrived = arriving.clone();
        watch.on_change(move |change| {
            arrived.lock().remove(&ObjectRef::from_obj(change.object));
            listener(change);
        });
        Self { role: role.clone(), cache: watch.start(role), arriving }
    }

    pub fn frozen(role: &Role, cache: Cache<M>) -> Self {
        Self { role: role.clone(), cache, arriving: Arc::default() }
    }

    fn api(&self, meta: &ObjectMeta) -> kube::Api<M> {
        self.role.api(meta.namespace.as_deref().unwrap_or_default())
    }
}

#[async_trait]
impl<M: Machine> MachineKind for Kind<M> {
    fn backend(&self) -> &'static str {
        M::BACKEND
    }

    fn finalizer(&self) -> &'static str {
        M::FINALIZER
    }

    fn changes_provider(&self) -> bool {
        M::CHANGES_PROVIDER
    }

    fn backend_name(&self, namespace: &str, name: &str) -> String {
        M::backend_name(namespace, name)
    }

    fn reference(&self, namespace: &str, name: &str) -> TypedRef {
        let (api_group, kind) = (M::group(&()).into(), M::kind(&()).into());
        TypedRef { api_group, kind, name: name.into(), namespace: Some(namespace.into()) }
    }

    fn cached(&self, namespace: &str, name: &str) -> Option<MachineView> {
        self.cache.get(&key(namespace, name)).as_deref().map(MachineView::of)
    }

    fn is_arriving(&self, namespace: &str, name: &str) -> bool {
        self.arriving
            .lock()
            .get(&key(namespace, name))
            .is_some_and(|since| since.elapsed() < CACHE_LAG)
            || self.cache.get(&key(namespace, name)).is_some()
    }

    fn any_uses(&self, namespace: &str, provider: &str) -> bool {
        let uses = |machine: &M| {
            machine.meta().namespace.as_deref() == Some(namespace)
                && machine.settings().provider_ref.name == provider
        };
        self.cache.find(uses).is_some()
    }

    fn normalise(&self, blueprint: &Blueprint) -> Result<Blueprint, Problem> {
        Ok(M::from_blueprint(blueprint)?.blueprint())
    }

    async fn synced(&self) {
        self.cache.synced().await;
    }

    async fn fetch(&self, namespace: &str, name: &str) -> Result<Option<MachineView>, Error> {
        Ok(if_found(self.role.api::<M>(namespace).get(name).await)?.as_ref().map(MachineView::of))
    }

    async fn write(&self, meta: ObjectMeta, blueprint: &Blueprint) -> Result<MachineView, Error> {
        let (api, params) = (self.api(&meta), self.role.post_params());
        let mut machine = M::from_blueprint(blueprint)?;
        *machine.meta_mut() = meta;
        if machine.resource_version().is_some() {
            return Ok(MachineView::of(
                &api.replace(&machine.name_any(), &params, &machine).await?,
            ));
        }
        let key = ObjectRef::from_obj(&machine);
        self.arriving.lock().insert(key.clone(), Instant::now());
        let created = api.create(&params, &machine).await;
        if created.is_err() {
            self.arriving.lock().remove(&key);
        }
        Ok(MachineView::of(&created?))
    }

    async fn annotate(&self, meta: &ObjectMeta, annotations: Value) -> Result<(), Error> {
        let patch = json!({"metadata": {"annotations": annotations}});
        self.role.patch(&self.api(meta), meta, patch).await?;
        Ok(())
    }

    async fn delete(&self, meta: &ObjectMeta) -> Result<(), Error> {
        Ok(self.role.delete(&self.api(meta), meta).await?)
    }

    async fn report_unattended(
        &self,
        namespace: &str,
        provider: &str,
        problem: &Problem,
    ) -> Result<(), Error> {
        let mut machines = self.cache.state();
        machines.retain(|machine| {
            machine.meta().namespace.as_deref() == Some(namespace)
                && machine.settings().provider_ref.name == provider
        });
        let api = self.role.api::<M>(namespace);
        for batch in machines.chunks(STATUS_WRITES) {
            let changed = Vec::from_iter(
                batch.iter().filter_map(|machine| as_unattended(&**machine, problem)),
            );
            try_join_all(changed.iter().map(|machine| self.role.replace_status(&api, machine)))
                .await?;
        }
        Ok(())
    }
}

/// The machine with the status that it has without a provider, or `None` if it needs no other.
fn as_unattended<M: Machine>(machine: &M, problem: &Problem) -> Option<M> {
    let (mut status, details) = machine.report();
    let reason = status.conditions.get(Ready).map(|ready| ready.reason.as_str());
    if reason == Some(problem.reason.as_str()) || awaits_controller(machine) {
        return None;
    }
    if Traces::of_machine(machine).is_empty() {
        // Any other reason, such as an earlier VM of this name, holds whether or not a provider runs.
        reason.is_none_or(|reason| reason == Reason::Pending.as_str()).then_some(())?;
        status.conditions.deny(Ready, problem);
    } else {
        for kind in [Ready, GuestReady] {
            status.conditions.set(kind, Status::Unknown, problem.reason.as_str(), &problem.message);
        }
    }
    let mut machine = machine.clone();
    machine.set_report(status, details);
    Some(machine)
}

#[derive(Default)]
pub struct Machines(Vec<Box<dyn MachineKind>>);

impl Machines {
    pub fn add(&mut self, kind: impl MachineKind + 'static) {
        self.0.push(Box::new(kind));
    }

    pub fn kinds(&self) -> impl Iterator<Item = &dyn MachineKind> {
        self.0.iter().map(Box::as_ref)
    }

    pub fn kind(&self, backend: &str) -> Result<&dyn MachineKind, Problem> {
        let kind = self.kinds().find(|kind| kind.backend() == backend);
        kind.ok_or_else(|| {
            Problem::new(Reason::Unsupported, format!("this release has no backend {backend}"))
        })
    }

    pub fn cached(&self, namespace: &str, name: &str) -> Option<MachineView> {
        self.kinds().find_map(|kind| kind.cached(namespace, name))
    }

    /// Asks the API server, since no cache is trusted to say that a machine is gone.
    pub async fn fetch(&self, namespace: &str, name: &str) -> Result<Option<MachineView>, Error> {
        for kind in self.kinds() {
            if let Some(machine) = kind.fetch(namespace, name).await? {
                return Ok(Some(machine));
            }
        }
        Ok(None)
    }

    pub async fn synced(&self) {
        futures::future::join_all(self.kinds().map(MachineKind::synced)).await;
    }
}
