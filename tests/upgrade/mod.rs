//! What the released version stored is taken over with no restart and no loss.

mod capture;
mod libvirt;
mod objects;
mod proxmox;
mod recording;
mod rehearsal;
mod vsphere;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use banlieue_lab::checkout;
use banlieue_lab::kubectl::text;
use banlieue_lab::process::poll;
use serde_json::{Value, json};

use self::recording::Calls;
use crate::cluster_api::ClusterBackend;
use crate::cluster_api::core::Core;
use crate::conformance::SeenVm;
use crate::conformance::images::{Importer, idle_disk};
use crate::environment::new_installation;
use crate::libvirt::Libvirt;
use crate::proxmox::{Proxmox, SharedStorage};
use crate::rig::{PROVIDER, Rig};
use crate::vsphere::VSphere;

/// A backend whose content can be saved as a fixture, and put back.
trait Upgradable: ClusterBackend + Importer {
    /// The image that every VM of the fixture comes from.
    fn base_image(&self, folder: &Path) -> Result<PathBuf> {
        idle_disk(folder)
    }
    /// Begins to note what `save` needs. Returns a patch for the Provider's spec.
    fn record(&self, calls: &Calls) -> Result<Value>;
    fn save(&self, calls: &Calls, folder: &Path) -> Result<()>;
    fn load(&self, folder: &Path) -> Result<Renames>;

    fn inspect(&self, vm: &SeenVm) -> Result<Facts>;
    /// Texts that hold the mark of the volume of `holder`, and of the import in the VMImage's `row`.
    fn other_marks(&self, holder: &SeenVm, row: &Value) -> Result<[String; 2]>;
}

struct Facts {
    /// Changes with each start.
    boot: String,
    /// Changes if the user data on the backend does.
    user_data: String,
    /// Holds the VM's mark.
    mark: String,
}

/// Ids that a server chose when the fixture was made, each with the one that it has chosen now.
#[derive(Default)]
struct Renames(HashMap<String, String>);

impl Renames {
    /// Only whole words are replaced, so that `vm-5` is not found in `vm-57`.
    fn apply(&self, text: &str) -> String {
        let ends_word = |character: char| !character.is_ascii_alphanumeric() && character != '-';
        let rename = |piece: &str| {
            let word = piece.trim_end_matches(ends_word);
            self.0.get(word).map_or(word, String::as_str).to_owned() + &piece[word.len()..]
        };
        text.split_inclusive(ends_word).map(rename).collect()
    }
}

fn fixture<H: Upgradable>() -> PathBuf {
    checkout("tests/upgrade/fixtures").join(H::BACKEND)
}

/// The fixtures hold this name, and ids that are derived from it.
fn namespace<H: Upgradable>() -> String {
    format!("{}-upgrade", H::SETTING)
}

/// Nothing runs until all is in place, as nothing of the new version does before an upgrade.
fn upgraded_rig<H: Upgradable>() -> Result<(Rig<H>, State)> {
    let mut installation = new_installation()?;
    let name = namespace::<H>();
    (installation.controller, installation.operator) = (None, None);
    let mut rig = Rig::on(Arc::new(installation), H::prepare(&name)?, &name)?;
    Core::new(&rig)?;
    let renames = rig.hypervisor.load(&fixture::<H>())?;
    objects::load(&rig, &fixture::<H>(), renames)?;
    let before = State::of(&rig)?;

    let installation = Arc::get_mut(&mut rig.installation).context("it is shared")?;
    installation.operator = Some(installation.role("operator", "--no-leader-elect")?);
    installation.controller = Some(installation.role("controller", "--no-leader-elect")?);
    rig.start_provider()?;
    Ok((rig, before))
}

/// What an upgrade must not change.
#[derive(Debug, PartialEq)]
struct State {
    /// Each with its boot, its user data, its hardware and its snapshots.
    vms: Vec<(SeenVm, String)>,
    volumes: Vec<String>,
    secrets: Vec<Value>,
    /// An upgrade may add to these, for marks.
    files: Vec<String>,
}

impl State {
    fn of<H: Upgradable>(rig: &Rig<H>) -> Result<Self> {
        let backend = &rig.hypervisor;
        let describe = |vm: SeenVm| {
            let Facts { boot, user_data, .. } = backend.inspect(&vm)?;
            ensure!(vm.power == "PoweredOn" && !boot.is_empty() && !user_data.is_empty(), "{vm:?}");
            let rest = (backend.hardware(&vm)?, backend.snapshots(&vm)?);
            Ok((vm, format!("{boot} {user_data} {rest:?}")))
        };
        let secrets = rig.kubectl.list("secrets")?.into_iter();
        Ok(Self {
            vms: backend.vms()?.into_iter().map(describe).collect::<Result<_>>()?,
            volumes: backend.volumes()?,
            secrets: secrets.map(|it| json!([it["metadata"]["name"], it["data"]])).collect(),
            files: [backend.files()?, backend.imported()?].concat(),
        })
    }
}

fn await_marks<H: Upgradable>(rig: &Rig<H>) -> Result<()> {
    let provider = rig.kubectl.await_that(&format!("provider/{PROVIDER}"), |provider| {
        provider["status"]["installation"].is_string()
    })?;
    let id = text(&provider["status"]["installation"]);
    let backend = &rig.hypervisor;
    let row = rig.await_imported_row()?;
    let db = rig.seen("db")?;
    poll(|| {
        let mut marks = backend.other_marks(&db, &row)?.to_vec();
        for vm in backend.vms()? {
            marks.push(backend.inspect(&vm)?.mark);
        }
        marks.retain(|mark| !mark.contains(&id));
        ensure!(marks.is_empty(), "these do not name installation {id}: {marks:#?}");
        Ok(())
    })
}

fn what_the_release_stored_is_taken_over<H: Upgradable>() -> Result<()> {
    let (rig, before) = upgraded_rig::<H>()?;
    let kubectl = &rig.kubectl;
    let backend = &rig.hypervisor;
    let core = Core::new(&rig)?;
    assert_eq!((before.vms.len(), before.volumes.len()), (5, 1));
    await_marks(&rig)?;

    // The conditions that came with the fixture are true already. A new generation needs new ones.
    let names: Vec<_> =
        kubectl.list("vm")?.iter().map(|vm| text(&vm["metadata"]["name"])).collect();
    for name in &names {
        let vm = format!("vm/{name}");
        kubectl.patch(&vm, &json!({"spec": {"deletionPolicy": "Delete"}}))?;
        for condition in ["Ready", "Synced"] {
            kubectl.await_condition(&vm, condition, "True")?;
            kubectl.await_condition(&rig.machine(name), condition, "True")?;
        }
    }
    core.await_machine("node")?;
    rig.await_holder(Some("db"))?;
    kubectl.await_condition("vmclaim/early", "Bound", "True")?;
    assert!(names.contains(&rig.bind("late", json!({}))?), "the warm member was replaced");
    backend.proxy().await_polls(2)?;
    let mut after = State::of(&rig)?;
    after.files.retain(|file| before.files.contains(file));
    assert_eq!(after, before);
    // The late claim has emptied the pool, which rightly says so.
    let warnings =
        kubectl.list("events --field-selector=type=Warning,reason!=MaxReplicasReached")?;
    assert_eq!(Vec::from_iter(warnings.iter().map(|event| text(&event["message"]))), [""; 0]);

    let old = text(&kubectl.get("vmsnapshot/old")?["status"]["backendName"]);
    rig.take_snapshot("new")?;
    assert_ne!(backend.current_snapshot(&rig.seen("db")?)?, old);
    rig.restore("undo", "old")?;
    assert_eq!(backend.current_snapshot(&rig.seen("db")?)?, old);
    // The old snapshot holds the old mark, which must not come back with it.
    await_marks(&rig)?;

    core.remove_machine("node")?;
    kubectl.delete("vmpool/ci vmclaim/early vmclaim/late vmsnapshot/old vmsnapshot/new")?;
    kubectl.delete("vm/db vm/web vmvolume/data")?;
    rig.delete_image()?;
    assert_eq!(backend.volumes()?, [""; 0]);
    rig.assert_nothing_left()
}

macro_rules! upgrade_suite {
    ($($module:ident: $backend:ty),+) => {$(
        mod $module {
            use super::*;

            #[test]
            fn what_the_release_stored_is_taken_over() -> Result<()> {
                super::what_the_release_stored_is_taken_over::<$backend>()
            }

            #[test]
            #[ignore = "make upgrade-fixtures runs this"]
            fn capture_the_fixture() -> Result<()> {
                capture::capture::<$backend>()
            }
        }
    )+};
}

upgrade_suite!(on_libvirt: Libvirt, on_proxmox: Proxmox<SharedStorage>, on_vsphere: VSphere);
