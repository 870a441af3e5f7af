//! What an import refuses or waits for. The provider's shared code decides that, so one backend shows it.

use anyhow::{Context, Result, ensure};
use banlieue_lab::http::{FileServer, Page};
use banlieue_lab::kubectl::{has_condition, text};
use banlieue_lab::process::{poll, shell};
use banlieue_lab::state;
use serde_json::{Value, json};

use super::Libvirt;
use crate::conformance::images::{Importer, make_disk, make_iso};
use crate::facts::{mentions, numbers};
use crate::rig::{PROVIDER, Rig};

#[test]
fn what_is_cut_short_unpacks_too_far_or_is_no_installer_is_refused() -> Result<()> {
    let rig = Rig::<Libvirt>::new("unsound-images")?;
    let server = FileServer::start()?;
    let folder = rig.scratch()?;
    make_disk(&folder)?;
    let iso = make_iso(&folder)?.display().to_string();
    let script = "convert() { qemu-img convert -f raw -O qcow2 $2 disk.raw $1; }
        convert plain ''; convert packed -c; convert split '-o extended_l2=on'; convert laid-out '-o preallocation=metadata'
        for whole in plain packed split; do head -c -70000 $whole >$whole-cut; done
        { head -c 512 disk.raw; head -c 300M /dev/zero | tr '\\0' x; } | zstd -q >swelling";
    shell(&format!("cd {}; {script}; head -c 40000 {iso} >cd-cut", folder.display()))?;
    let outcome = |name: &str, spec| {
        let url = server.put(&format!("/{name}"), Page::File(folder.join(name)));
        rig.import(&url, json!({}), spec)?;
        let is_decided = |image: &Value| {
            ["True", "ImportFailed"].iter().any(|end| has_condition(image, "Ready", end))
        };
        let image = rig.kubectl.await_that(&rig.image_name(), is_decided)?;
        Ok::<_, anyhow::Error>(image["status"]["perProvider"][0].clone())
    };
    let manual = json!({"template": {"installMode": "manual"}});
    let mut accepted = Vec::new();
    for name in ["plain-cut", "packed-cut", "split-cut", "cd-cut", "swelling"] {
        let row = outcome(name, if name == "cd-cut" { manual.clone() } else { json!({}) })?;
        // The refusal of a truncated file gives its length, and that of the other the limit on growth.
        let figure = if name == "swelling" { 100 } else { folder.join(name).metadata()?.len() };
        accepted.extend((!numbers(text(&row["message"])).contains(&figure)).then_some(name));
    }
    rig.kubectl.apply(&rig.image(manual))?;
    let image = rig.kubectl.await_that(&rig.image_name(), |image| {
        ["True", "Unsupported"].iter().any(|end| has_condition(image, "Ready", end))
    })?;
    accepted.extend(has_condition(&image, "Ready", "True").then_some("a disk as an installer"));
    assert_eq!(accepted, [""; 0]);
    assert_eq!(rig.hypervisor.imported()?, [""; 0]);

    for name in ["plain", "packed", "split", "laid-out"] {
        let row = outcome(name, json!({}))?;
        assert_eq!(row["ready"], true, "{name}: {row}");
    }

    // Once its Provider has gone nothing can remove an import, so it is named.
    let import = text(&rig.await_imported_row()?["resolvedRef"]);
    rig.kubectl.delete(&format!("provider/{PROVIDER}"))?;
    let events = rig.kubectl.within("default");
    events
        .await_that("events.events.k8s.io", |event| {
            event["reason"] == "LeftBehind" && text(&event["note"]).contains(&import)
        })
        .map(drop)
}

/// Only libvirt's pools are real file systems, which a test can fill.
#[test]
fn an_import_waits_at_the_reserve_and_is_downloaded_once() -> Result<()> {
    let rig = Rig::<Libvirt>::new("image-reserve")?;
    let server = FileServer::start()?;
    let pool = state(format!("pools/{0}/{0}", rig.name))?.display().to_string();
    shell(&format!(
        "mount -o remount,size=400m {pool}
         fallocate -l $(($(df --output=avail -B1 {pool} | tail -1) - (41 << 20))) {pool}/filler"
    ))?;
    let url = server.put("/image", Page::File(make_disk(&rig.scratch()?)?));
    rig.import(&url, json!({}), json!({}))?;
    rig.await_image("OutOfCapacity")?;
    let provider = rig.provider_process.as_ref().context("no provider")?;
    poll(|| {
        let is_try = |line: &&String| mentions(line, &["audit", "import"]);
        ensure!(provider.lines().iter().filter(is_try).count() >= 2, "it has not tried again");
        Ok(())
    })?;
    assert_eq!(rig.hypervisor.imported()?, [""; 0]);

    std::fs::remove_file(format!("{pool}/filler"))?;
    rig.await_image("True")?;
    assert_eq!(server.requests_for("/image").len(), 1);
    rig.delete_image()
}
