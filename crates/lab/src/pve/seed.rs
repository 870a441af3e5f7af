//! What a new cluster has.

use super::call::Call;
use super::config::Config;
use super::failure::Outcome;
use super::property::{GIB, MIB, TIB};
use super::storage::Wanted;

const TEMPLATE: u32 = 9000;

pub fn populate(call: &mut Call) -> Outcome {
    let shared = call.state.options.shared_storage;
    let storages = &mut call.state.storages;
    storages.add("local", "dir", false, "iso,vztmpl,backup,import", 100 * GIB);
    storages.add("local-lvm", "lvmthin", false, "images,rootdir", 4 * TIB);
    if shared {
        storages.add("ceph", "rbd", true, "images,rootdir", 64 * TIB);
        storages.add("nfs", "nfs", true, "images,iso", 16 * TIB);
        storages.add("thick", "lvm", false, "images,rootdir", 4 * TIB);
    }
    let home = if shared { "ceph" } else { "local-lvm" };
    let disk = storages.allocate("pve1", home, Wanted::disk(TEMPLATE, GIB))?;
    let disk = storages.make_base("pve1", &disk)?;
    let seed = Wanted { cloud_init: true, ..Wanted::disk(TEMPLATE, 4 * MIB) };
    let seed = storages.allocate("pve1", home, seed)?;
    let config = Config::of(&[
        ("boot", "c"),
        ("bootdisk", "scsi0"),
        ("description", "A tiny cloud image.\nDo not start."),
        ("ide2", &format!("{seed},media=cdrom")),
        ("memory", "512"),
        ("meta", "creation-qemu=9.2.0,ctime=1750000000"),
        ("name", "tiny"),
        ("net0", "virtio=BC:24:11:00:90:00,bridge=vmbr0"),
        ("protection", "1"),
        ("scsi0", &format!("{disk},size=1G")),
        ("scsihw", "virtio-scsi-pci"),
        ("smbios1", "uuid=0b5e9000-51c4-4a7e-8d20-6f3a1c7e9b42"),
        ("tags", "template"),
        ("template", "1"),
        ("vmgenid", "7d2c9000-e1b8-4f06-9a53-c48e20d7f615"),
    ]);
    call.save(TEMPLATE, &config)?;
    call.state.collect_at_once(TEMPLATE);
    call.state.pools.insert("apps".into(), None);
    Ok(())
}
