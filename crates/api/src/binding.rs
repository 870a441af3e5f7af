//! What the controller decides once and keeps in annotations, where backups carry it along.

use crate::condition::Problem;
use crate::provider::ProviderKey;
use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::blueprint::{Image, Machine};
use crate::cold_migration::ColdMigration;
use crate::common::{Labels, StaticAddress, Subnet, Target};
use crate::identity::Identity;
use crate::names::annotation;
use crate::sizing::PinnedClass;
use crate::stored::{self, Stored};
use crate::vm::VirtualMachine;

/// With the VirtualMachine's spec and its user data, a binding is all that a machine is built from.
#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    pub identity: Identity,
    pub class: PinnedClass,
    pub placement: Placement,
    pub moving: Option<Move>,
    pub cold_migration: Option<Box<ColdMigration>>,
    pub addresses: Claimed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub id: String,
    pub to: Placement,
    #[serde(default, skip_serializing_if = "crate::common::is_default")]
    pub cancelled: bool,
    /// Whether it only evens out the load, so that the VM may as well stay.
    #[serde(default, skip_serializing_if = "crate::common::is_default")]
    pub rebalances: bool,
    /// Whether the VM is started anew there, because its host is fenced.
    #[serde(default, skip_serializing_if = "crate::common::is_default")]
    pub fails_over: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    #[serde(default)]
    pub provider_namespace: String,
    pub provider: String,
    pub provider_class: String,
    pub backend: String,
    pub failure_domain: String,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub location: Labels,
    pub scheduled_at: Time,
    pub image: Image,
    /// By storage class.
    pub storage: BTreeMap<String, Target>,
    /// By network class.
    pub networks: BTreeMap<String, Network>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub target: Target,
    #[serde(default, skip_serializing_if = "crate::common::is_default")]
    pub subnet: Subnet,
}

impl Move {
    pub fn new(id: String, to: Placement) -> Self {
        Self { id, to, cancelled: false, rebalances: false, fails_over: false }
    }
}

impl Placement {
    pub fn provider_key(&self) -> ProviderKey<'_> {
        (&self.provider_namespace, &self.provider)
    }
}

impl Binding {
    /// The binding on a VirtualMachine or a machine, if it is whole and was issued to it. This fails if
    /// any part is damaged, so use it for whatever leads to a write.
    pub fn read(object: &impl ResourceExt) -> Result<Option<Self>, Problem> {
        let annotations = object.annotations();
        let namespace = object.meta().namespace.as_deref().unwrap_or_default();
        let placement = stored::read(annotations, namespace)?;
        let class = stored::read(annotations, namespace)?;
        let moving = stored::read(annotations, namespace)?;
        let cold_migration = stored::read(annotations, namespace)?.map(Box::new);
        let addresses = stored::read(annotations, namespace)?.unwrap_or_default();
        let parts = Identity::of(object).zip(class).zip(placement);
        Ok(parts.map(|((identity, class), placement)| Self {
            identity,
            class,
            placement,
            moving,
            cold_migration,
            addresses,
        }))
    }

    /// As [`Binding::read`], but damaged parts count as absent. A VM whose addresses cannot be read
    /// still takes up its room.
    pub fn of(object: &impl ResourceExt) -> Option<Self> {
        Some(Self {
            identity: Identity::of(object)?,
            class: read(object)?,
            placement: read(object)?,
            moving: read(object),
            cold_migration: read(object).map(Box::new),
            addresses: read(object).unwrap_or_default(),
        })
    }

    /// Where the VM is and, if it is migrating, where it will be or has its other copy.
    pub fn placements(&self) -> impl Iterator<Item = &Placement> {
        let other = self.cold_migration.iter().map(|migration| &migration.other);
        std::iter::once(&self.placement)
            .chain(self.moving.iter().map(|moving| &moving.to))
            .chain(other)
    }

    /// The annotations that store `binding`, with `None` for each that must be absent.
    pub fn annotations(binding: Option<&Self>) -> [(&'static str, Option<String>); 6] {
        let addresses =
            binding.map(|binding| &binding.addresses).filter(|addresses| !addresses.is_empty());
        [
            (annotation::ADDRESSES, addresses.map(stored::write)),
            (annotation::MACHINE_ID, binding.map(|binding| binding.identity.id.clone())),
            (annotation::PINNED_CLASS, binding.map(|binding| stored::write(&binding.class))),
            (annotation::PLACEMENT, binding.map(|binding| stored::write(&binding.placement))),
            (
                annotation::MIGRATION,
                binding.and_then(|it| it.cold_migration.as_deref()).map(stored::write),
            ),
            (
                annotation::MOVE,
                binding.and_then(|binding| binding.moving.as_ref()).map(stored::write),
            ),
        ]
    }
}

/// The addresses that pools have given, by interface.
pub type Claimed = BTreeMap<String, StaticAddress>;

/// Without those that came along with copied YAML.
pub fn claimed_by(object: &impl ResourceExt) -> Claimed {
    Identity::of(object).and_then(|_| read(object)).unwrap_or_default()
}

/// What shows that something may exist on the backend. A machine and its VirtualMachine each
/// keep a copy, so that it survives the loss of either.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CreationRecord {
    pub intent: Option<String>,
    pub provider_id: Option<String>,
}

impl CreationRecord {
    pub fn of_vm(vm: &VirtualMachine) -> Self {
        let read = |key| vm.annotations().get(key).cloned();
        Self { intent: read(annotation::INTENT), provider_id: read(annotation::PROVIDER_ID) }
    }

    pub fn of_machine(machine: &impl Machine) -> Self {
        let intent = machine.annotations().get(annotation::INTENT).cloned();
        Self { intent, provider_id: machine.settings().provider_id.clone() }
    }

    /// If so, creation never began, and deletion needs no backend.
    pub fn is_empty(&self) -> bool {
        self.intent.is_none() && self.provider_id.is_none()
    }
}

/// A place that had no room for a VM, and the id that the VM had there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Refusal {
    pub id: String,
    #[serde(default)]
    pub provider_namespace: String,
    pub provider: String,
    pub failure_domain: String,
}

/// A record that cannot be read is left out here, and reported by [`stored::check`].
fn read<T: Stored>(object: &impl ResourceExt) -> Option<T> {
    stored::read(object.annotations(), object.meta().namespace.as_deref()?).ok()?
}
