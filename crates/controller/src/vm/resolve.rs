//! Finds what a VM refers to, and checks that the parts go together.

use std::sync::Arc;

use banlieue_api::class::{VMClass, VMClassSpec};
use banlieue_api::condition::{Problem, Reason};
use banlieue_api::image::VMImage;
use banlieue_api::vm::{VirtualMachine, VirtualMachineSpec};
use banlieue_runtime::objects::{Object, is_deleting};
use kube::runtime::reflector::{ObjectRef, Store};

use crate::context::Context;

/// The class and image for a VM that is about to be pinned to them.
pub fn references(
    context: &Context,
    vm: &VirtualMachine,
) -> Result<(Arc<VMClass>, Arc<VMImage>), Problem> {
    let class = find(&context.classes, &vm.spec.class_ref.name, Reason::ClassNotFound)?;
    let image = find(&context.images, &vm.spec.image_ref.name, Reason::ImageNotFound)?;
    if class.spec.tpm_enabled && !image.spec.installs() {
        let message = format!(
            "VMClass {} has a TPM, so each VM must install itself, but VMImage {} is installed once \
             for all; use an image whose template.installMode is deferred or manual",
            vm.spec.class_ref.name, vm.spec.image_ref.name
        );
        return Err(Problem::new(Reason::ImageClassMismatch, message));
    }
    check_overrides(&vm.spec, &class.spec)?;
    Ok((class, image))
}

fn find<K: Object>(store: &Store<K>, name: &str, reason: Reason) -> Result<Arc<K>, Problem> {
    let kind = K::kind(&());
    match store.get(&ObjectRef::new(name)) {
        Some(object) if is_deleting(&*object) => {
            Err(Problem::new(reason, format!("{kind} {name} is being deleted")))
        }
        Some(object) => Ok(object),
        None => {
            Err(Problem::new(reason, format!("waiting for {kind} {name}, which does not exist")))
        }
    }
}

pub fn check_overrides(spec: &VirtualMachineSpec, class: &VMClassSpec) -> Result<(), Problem> {
    let class_name = &spec.class_ref.name;
    let invalid = |message| Err(Problem::new(Reason::InvalidOverride, message));
    let (disks, interfaces) = (&class.hardware.disks, &class.network.interfaces);
    let processor = &class.hardware.processor;
    match (spec.hardware_override.cpus, processor.max_cpus, processor.sockets) {
        (Some(cpus), Some(most), _) if cpus > most => {
            return invalid(format!(
                "hardwareOverride gives {cpus} CPUs, above the maxCPUs of {most} in VMClass {class_name}"
            ));
        }
        (Some(cpus), None, Some(sockets)) if !cpus.is_multiple_of(sockets) => {
            return invalid(format!(
                "hardwareOverride gives {cpus} CPUs, which the {sockets} sockets of VMClass {class_name} do not divide"
            ));
        }
        _ => {}
    }
    for wanted in &spec.hardware_override.disk_overrides {
        let name = &wanted.name;
        let Some(disk) = disks.iter().find(|disk| disk.name == *name) else {
            let known = disks.iter().map(|disk| &*disk.name).collect::<Vec<_>>().join(", ");
            return invalid(format!(
                "diskOverrides names {name}, but the disks of VMClass {class_name} are: {known}"
            ));
        };
        if wanted.size_gib < disk.size_gib {
            return invalid(format!(
                "diskOverrides gives {name} {} GiB, below the {} GiB of VMClass {class_name}; a disk can only be larger",
                wanted.size_gib, disk.size_gib
            ));
        }
    }
    for name in spec.network_overrides.iter().map(|wanted| &wanted.name) {
        if !interfaces.iter().any(|interface| interface.name == *name) {
            let known =
                interfaces.iter().map(|interface| &*interface.name).collect::<Vec<_>>().join(", ");
            return invalid(format!(
                "networkOverrides names {name}, but the interfaces of VMClass {class_name} are: {known}"
            ));
        }
    }
    for interface in interfaces {
        let name = &interface.name;
        let overridden = spec.network_overrides.iter().any(|wanted| wanted.name == *name);
        if interface.ipam.fixed.is_some() && !overridden {
            let message = format!(
                "interface {name} of VMClass {class_name} is static; give its address in networkOverrides"
            );
            return Err(Problem::new(Reason::AddressMissing, message));
        }
    }
    Ok(())
}
