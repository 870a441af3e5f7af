//! Checks the references between manifests. A name that none of them has may be in the cluster, so
//! that is only a warning.

use std::collections::HashMap;

use banlieue_api::class::VMClassSpec;
use banlieue_api::condition::Reason;
use banlieue_api::names::key::USER_DATA;
use banlieue_api::provider::ProviderSpec;
use banlieue_api::ssh_keys::{AuthorizedKeys, SshKeySource};
use banlieue_api::vm::VirtualMachineSpec;
use banlieue_controller::{Timetable, check_image, check_overrides, check_rescue_image};
use banlieue_runtime::objects::data_of_secret;
use k8s_openapi::api::core::v1::Secret;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::kinds::Kinds;
use crate::manifest::Severity::{Error, Warning};
use crate::manifest::{Finding, Manifest};
use crate::names::suggestion;

/// A kind, a field within its spec, and the kind that the field names.
const REFERENCES: [(&str, &str, &str); 15] = [
    ("VirtualMachine", "source.snapshotRef", "VirtualMachineSnapshot"),
    ("VirtualMachine", "source.virtualMachineRef", "VirtualMachine"),
    ("VirtualMachine", "source.backupRef", "VirtualMachineBackup"),
    ("VMVolume", "source.snapshotRef", "VirtualMachineSnapshot"),
    ("VMVolume", "source.backupRef", "VirtualMachineBackup"),
    ("VirtualMachineBackup", "virtualMachineRef", "VirtualMachine"),
    ("VirtualMachineMigration", "virtualMachineRef", "VirtualMachine"),
    ("VMBackupLocation", "s3.credentialsRef", "Secret"),
    ("VMBackupLocation", "encryptionKeyRef", "Secret"),
    ("VMSnapshotSchedule", "virtualMachineRef", "VirtualMachine"),
    ("VirtualMachineSession", "virtualMachineRef", "VirtualMachine"),
    ("VirtualMachineSnapshot", "virtualMachineRef", "VirtualMachine"),
    ("VirtualMachineRestore", "virtualMachineRef", "VirtualMachine"),
    ("VirtualMachineRestore", "snapshotRef", "VirtualMachineSnapshot"),
    ("VirtualMachineClaim", "poolRef", "VirtualMachinePool"),
];

/// Kind, namespace and name.
type Key<'a> = (&'a str, &'a str, &'a str);

struct Files<'a> {
    kinds: &'a Kinds,
    namespace: &'a str,
    objects: HashMap<Key<'a>, &'a Manifest>,
    volume_users: HashMap<(&'a str, String), &'a str>,
    findings: Vec<Finding>,
}

pub fn check(kinds: &Kinds, manifests: &[Manifest], namespace: &str) -> Vec<Finding> {
    let mut files = Files {
        kinds,
        namespace,
        objects: HashMap::new(),
        volume_users: HashMap::new(),
        findings: Vec::new(),
    };
    let is_relevant =
        |manifest: &&Manifest| kinds.of(manifest).is_some() || manifest.text("/apiVersion") == "v1";
    for manifest in
        manifests.iter().filter(is_relevant).filter(|manifest| !manifest.name().is_empty())
    {
        let earlier =
            files.objects.insert(files.key(manifest, manifest.kind(), manifest.name()), manifest);
        if let Some(earlier) = earlier.filter(|_| kinds.of(manifest).is_some()) {
            let message = format!("is also at {}:{}; keep one", earlier.file, earlier.line_of(""));
            files.findings.push(manifest.finding(Error, "metadata.name", message));
        }
    }
    for manifest in manifests.iter().filter(|manifest| kinds.of(manifest).is_some()) {
        for (_, field, kind) in REFERENCES.iter().filter(|(own, ..)| *own == manifest.kind()) {
            files.follow(
                manifest,
                &format!("spec.{field}.name"),
                kind,
                manifest.text(&format!("/spec/{}/name", field.replace('.', "/"))),
            );
        }
        match manifest.kind() {
            "VirtualMachine" => files.check_vm(manifest, "spec"),
            "VirtualMachinePool" | "VirtualMachineSet" => {
                files.check_vm(manifest, "spec.template.spec")
            }
            "VMClass" => files.check_class(manifest),
            "VMSnapshotSchedule" => {
                let fault =
                    files.read(manifest, "spec").and_then(|spec| Timetable::of(&spec).err());
                files.findings.extend(fault.map(|(field, cause)| {
                    manifest.finding(Error, &format!("spec.{field}"), cause)
                }));
            }
            _ => {}
        }
    }
    files.findings
}

impl<'a> Files<'a> {
    /// The key of what `from` would mean by this kind and name.
    fn key<'k>(&self, from: &'k Manifest, kind: &'k str, name: &'k str) -> Key<'k>
    where
        'a: 'k,
    {
        let is_global =
            self.kinds.0.iter().any(|known| known.resource.kind == kind && !known.is_namespaced);
        let namespace = Some(from.text("/metadata/namespace"))
            .filter(|name| !name.is_empty())
            .unwrap_or(self.namespace);
        (kind, if is_global { "" } else { namespace }, name)
    }

    /// `None` if the schema has refused it.
    fn read<T: DeserializeOwned>(&self, manifest: &Manifest, field: &str) -> Option<T> {
        let mut object = self.kinds.of(manifest)?.with_defaults(&manifest.object);
        serde_json::from_value(object.pointer_mut(&format!("/{}", field.replace('.', "/")))?.take())
            .ok()
    }

    fn find(&self, from: &Manifest, kind: &str, name: &str) -> Option<&'a Manifest> {
        self.objects.get(&self.key(from, kind, name)).copied()
    }

    fn follow(
        &mut self,
        from: &Manifest,
        field: &str,
        kind: &str,
        name: &str,
    ) -> Option<&'a Manifest> {
        let found = self.find(from, kind, name);
        if found.is_none() && !name.is_empty() {
            let (_, namespace, _) = self.key(from, kind, name);
            let others = self
                .objects
                .keys()
                .filter(|other| (other.0, other.1) == (kind, namespace))
                .map(|other| other.2);
            let message = format!(
                "these files have no {kind} {name}, so it must exist in the cluster{}",
                suggestion(name, others)
            );
            self.findings.push(from.finding(Warning, field, message));
        }
        found
    }

    fn check_vm(&mut self, vm: &'a Manifest, at: &str) {
        let Some(spec) = self.read::<VirtualMachineSpec>(vm, at) else { return };
        let class =
            self.follow(vm, &format!("{at}.classRef.name"), "VMClass", &spec.class_ref.name);
        let image = self.follow(
            vm,
            &format!("{at}.imageRef.name"),
            "VMImage",
            spec.image_name().unwrap_or_default(),
        );
        if let Some(class) = class.and_then(|class| self.read::<VMClassSpec>(class, "spec")) {
            let pairing = image
                .and_then(|image| check_image(&spec, &class, &self.read(image, "spec")?).err());
            for problem in check_overrides(&spec, &class).err().into_iter().chain(pairing) {
                let field = match problem.reason {
                    Reason::ImageClassMismatch => "imageRef",
                    _ if problem.message.contains("networkOverrides") => "networkOverrides",
                    _ => "hardwareOverride",
                };
                self.findings.push(vm.finding(Error, &format!("{at}.{field}"), problem.message));
            }
        }
        if let Some(name) = spec.rescue_image_name() {
            let field = format!("{at}.rescue.imageRef.name");
            let image = self.follow(vm, &field, "VMImage", name);
            let problem =
                image.and_then(|it| check_rescue_image(name, &self.read(it, "spec")?).err());
            self.findings.extend(problem.map(|problem| vm.finding(Error, &field, problem.message)));
        }
        self.check_ssh_keys(vm, at, &spec.ssh_keys);
        spec.adopt.filter(|adopt| adopt.provider_namespace.is_none()).inspect(|adopt| {
            self.follow(vm, &format!("{at}.adopt.providerName"), "Provider", &adopt.provider_name);
        });
        for (index, volume) in spec.volumes.iter().enumerate() {
            let field = format!("{at}.volumes[{index}].name");
            self.follow(vm, &field, "VMVolume", &volume.name);
            let other =
                self.volume_users.insert((self.key(vm, "", "").1, volume.name.clone()), vm.name());
            self.findings.extend(other.map(|other| {
                vm.finding(
                    Error,
                    &field,
                    format!("the VM {other} also has this volume; remove it from one of them"),
                )
            }));
        }
        let data = spec.user_data.unwrap_or_default();
        for (field, kind, source) in [
            ("secretRef", "Secret", data.secret_ref),
            ("configMapRef", "ConfigMap", data.config_map_ref),
        ] {
            let Some((holder, source)) =
                source.and_then(|source| Some((self.find(vm, kind, &source.name)?, source)))
            else {
                continue;
            };
            let parts = ["data", "stringData", "binaryData"]
                .into_iter()
                .filter_map(|part| holder.object[part].as_object());
            let (keys, key): (Vec<_>, _) = (
                parts.flat_map(|part| part.keys()).map(String::as_str).collect(),
                source.key.as_deref().unwrap_or(USER_DATA),
            );
            if !keys.contains(&key) {
                let message =
                    format!("{kind} {} has no key {key}{}", source.name, suggestion(key, keys));
                self.findings.push(vm.finding(Error, &format!("{at}.userData.{field}"), message));
            }
        }
    }

    fn check_ssh_keys(&mut self, vm: &Manifest, at: &str, sources: &[SshKeySource]) {
        let mut keys = AuthorizedKeys::default();
        for (index, source) in sources.iter().enumerate() {
            let secret = self.find(vm, "Secret", &source.secret_ref.name);
            let Some(secret) = secret.and_then(|it| Secret::deserialize(&it.object).ok()) else {
                continue;
            };
            let mut data = data_of_secret(&secret);
            data.extend(secret.string_data.into_iter().flatten().map(|(key, it)| (key, it.into())));
            if let Err(problem) = keys.add(source, Some(&data)) {
                let field = format!("{at}.sshKeys[{index}].secretRef");
                self.findings.push(vm.finding(Error, &field, problem.message));
            }
        }
    }

    fn check_class(&mut self, manifest: &Manifest) {
        let providers = self.objects.values().filter(|other| other.kind() == "Provider");
        let offers: Vec<_> = providers
            .filter_map(|provider| self.read::<ProviderSpec>(provider, "spec"))
            .map(|spec| spec.capabilities)
            .collect();
        let Some(class) = self.read::<VMClassSpec>(manifest, "spec").filter(|_| !offers.is_empty())
        else {
            return;
        };
        let storage: Vec<_> = offers
            .iter()
            .flat_map(|offer| &offer.storage_classes)
            .map(|class| &*class.name)
            .collect();
        let networks: Vec<_> = offers
            .iter()
            .flat_map(|offer| &offer.network_classes)
            .map(|class| &*class.mapping.name)
            .collect();
        let disks = class.hardware.disks.iter().enumerate().map(|(index, disk)| {
            (format!("spec.hardware.disks[{index}].storageClass"), &disk.storage_class, &storage)
        });
        let nics = class.network.interfaces.iter().enumerate().map(|(index, nic)| {
            (
                format!("spec.network.interfaces[{index}].networkClass"),
                &nic.network_class,
                &networks,
            )
        });
        for (field, name, offered) in
            disks.chain(nics).filter(|(_, name, offered)| !offered.contains(&name.as_str()))
        {
            let message = format!(
                "no Provider in these files offers {name}{}",
                suggestion(name, offered.iter().copied())
            );
            self.findings.push(manifest.finding(Warning, &field, message));
        }
    }
}
