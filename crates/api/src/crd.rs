//! The CustomResourceDefinitions.

use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::backends::BACKENDS;
use crate::backup::VirtualMachineBackup;
use crate::backup_location::VMBackupLocation;
use crate::class::VMClass;
use crate::image::VMImage;
use crate::migration::VirtualMachineMigration;
use crate::pool::VirtualMachinePool;
use crate::provider::Provider;
use crate::provider_class::ProviderClass;
use crate::quota::VMQuota;
use crate::schedule::VMSnapshotSchedule;
use crate::schema;
use crate::session::VirtualMachineSession;
use crate::set::VirtualMachineSet;
use crate::snapshot::{VirtualMachineRestore, VirtualMachineSnapshot};
use crate::vm::VirtualMachine;
use crate::vm_claim::VirtualMachineClaim;
use crate::volume::VMVolume;

/// Every CRD, as it is applied. No rule may use CEL's `.?`, which `banlieue validate` cannot read.
pub fn all() -> Vec<Value> {
    // On the root, because pool templates share the spec type and may change their image.
    let fixed = |field: &str, kind: &str| {
        json!({
            "rule": format!("has(self.spec.{field}) ? has(oldSelf.spec.{field}) && self.spec.{field} == oldSelf.spec.{field} : !has(oldSelf.spec.{field})"),
            "fieldPath": format!(".spec.{field}"),
            "message": format!("cannot be changed; make another {kind}"),
        })
    };
    let origin = ["imageRef", "adopt", "source"].map(|field| fixed(field, "VirtualMachine"));
    let one_vm = json!({"rule": "!has(self.spec.template.spec.adopt)", "message": "a pool's members cannot be adopted"});
    let imaged = json!({"rule": "!has(self.spec.template.spec.source)", "message": "a pool's members are made from an image; use imageRef"});
    let unshared = json!({
        "rule": "!has(self.spec.template.spec.volumes) || size(self.spec.template.spec.volumes) == 0",
        "message": "a volume belongs to one VM at a time; remove volumes from the template",
    });
    let disposable = json!({
        "rule": "[self.spec.template.spec].all(vm, !(has(vm.deletionPolicy) && vm.deletionPolicy == 'Retain') && !(has(vm.deletionProtection) && vm.deletionProtection) && !(has(vm.paused) && vm.paused))",
        "message": "a pool's members are destroyed after use; remove deletionPolicy, deletionProtection and paused from the template",
    });
    let own_mac = json!({
        "rule": "!has(self.spec.template.spec.networkOverrides) || self.spec.template.spec.networkOverrides.all(nic, !has(nic.macAddress))",
        "message": "members cannot share a MAC address; remove macAddress from the template",
    });
    let boots = json!({
        "rule": "self.spec.readiness != 'GuestReady' || self.spec.template.spec.desiredPowerState == 'PoweredOn'",
        "message": "only a member that is PoweredOn can be GuestReady; use the readiness InfrastructureReady",
    });
    // The disk's real size counts, so that a request which was too large can be taken back.
    let never_shrunk = json!({
        "rule": "self.spec.sizeGiB >= oldSelf.spec.sizeGiB || !has(oldSelf.status) || !has(oldSelf.status.sizeGiB) || self.spec.sizeGiB >= oldSelf.status.sizeGiB",
        "fieldPath": ".spec.sizeGiB",
        "message": "a volume is never shrunk; ask for at least its present size, which is in status.sizeGiB",
    });
    let for_sets = [
        ("size(self.metadata.name) <= 59", "a set's name has at most 59 characters, so that its VMs' host names fit"),
        ("!has(self.spec.template.spec.adopt) && !has(self.spec.template.spec.source)", "a set's VMs are made from an image; use imageRef"),
        (
            "!has(self.spec.template.spec.volumes) || size(self.spec.template.spec.volumes) == 0",
            "a volume belongs to one VM at a time; use volumeTemplates",
        ),
        (
            "!has(self.spec.template.spec.deletionPolicy) || self.spec.template.spec.deletionPolicy != 'Retain'",
            "a retained VM would be in the way of its replacement; remove deletionPolicy from the template",
        ),
        (
            "!has(self.spec.template.spec.networkOverrides) || self.spec.template.spec.networkOverrides.all(nic, !has(nic.macAddress) && !has(nic.static) && !has(nic.additionalAddresses))",
            "a set's VMs cannot share an address; remove it from the template, and use addressing",
        ),
    ]
    .map(|(rule, message)| json!({"rule": rule, "message": message}));
    let mut crds = vec![
        with_rules(finish::<VirtualMachine>(), json!(origin)),
        with_rules(finish::<VirtualMachineSet>(), json!(for_sets)),
        finish::<VirtualMachineClaim>(),
        finish::<VirtualMachineSnapshot>(),
        finish::<VirtualMachineRestore>(),
        finish::<VirtualMachineBackup>(),
        finish::<VirtualMachineMigration>(),
        finish::<VMBackupLocation>(),
        finish::<VMSnapshotSchedule>(),
        finish::<VirtualMachineSession>(),
        with_rules(finish::<VMVolume>(), json!([never_shrunk, fixed("source", "VMVolume")])),
        finish::<VMQuota>(),
        finish::<VMClass>(),
        finish::<VMImage>(),
        finish::<Provider>(),
        finish::<ProviderClass>(),
        with_rules(
            finish::<VirtualMachinePool>(),
            json!([one_vm, imaged, unshared, disposable, own_mac, boots]),
        ),
    ];
    crds.extend(BACKENDS.iter().flat_map(|backend| (backend.crds)()));
    crds
}

/// The CRDs of a cluster kind, a machine kind, and their templates.
pub(crate) fn of_backend<C, CT, M, MT>() -> [Value; 4]
where
    C: CustomResourceExt,
    CT: CustomResourceExt,
    M: CustomResourceExt,
    MT: CustomResourceExt,
{
    [finish::<C>(), finish::<CT>(), finish::<M>(), without_records(finish::<MT>())]
}

fn with_rules(mut crd: Value, rules: Value) -> Value {
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["x-kubernetes-validations"] = rules;
    crd
}

/// Cluster API copies a machine template under its own rights, so one must not carry what the roles
/// record on a machine. The rules are not on the root, where a stored template that breaks them
/// would fail every later write.
fn without_records(mut crd: Value) -> Value {
    let root = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    let template = &mut root["properties"]["spec"]["properties"]["template"]["properties"];
    for part in ["labels", "annotations"] {
        if let Ok(keys) = (&mut template["metadata"]["properties"][part]).try_into() {
            schema::no_reserved_keys(keys);
        }
    }
    if let Ok(spec) = (&mut template["spec"]).try_into() {
        let message = "banlieue writes providerID and moveTo for each machine; remove them";
        schema::add_rule(spec, "!has(self.providerID) && !has(self.moveTo)", message);
    }
    crd
}

/// Helm, Flux and other users of kstatus take an object with no status for one that is ready. This
/// default has them wait until a controller has seen it.
fn default_to_unobserved(root: &mut Value) {
    if let Some(generation) = root.pointer_mut("/properties/status/properties/observedGeneration") {
        generation["default"] = json!(-1);
        root["properties"]["status"]["default"] = json!({});
    }
}

/// kubectl compares a list as a whole, so a default in one would make every apply look like a change.
/// The roles fill those in as they read.
fn drop_defaults_in_lists(schema: &mut Value, is_in_list: bool) {
    let Value::Object(schema) = schema else { return };
    if is_in_list
        && let Some(default) = schema.remove("default")
        && let Some(Value::String(description)) = schema.get_mut("description")
    {
        *description += &format!(" Unset means `{}`.", default.to_string().trim_matches('"'));
    }
    if let Some(Value::Object(fields)) = schema.get_mut("properties") {
        fields.values_mut().for_each(|field| drop_defaults_in_lists(field, is_in_list));
    }
    schema.get_mut("items").into_iter().for_each(|items| drop_defaults_in_lists(items, true));
}

/// Adds what all our kinds have in common.
fn finish<K: CustomResourceExt>() -> Value {
    let mut crd = json!(K::crd());
    // `kubectl get banlieue` must work for a tenant, who may not list these.
    let kind = crd["spec"]["names"]["kind"].as_str().unwrap_or_default();
    let is_hidden = ["Provider", "ProviderClass", "Location", "Cluster", "Template"]
        .iter()
        .any(|it| kind.ends_with(it));
    let mut categories =
        if is_hidden { vec!["banlieue-all"] } else { vec!["banlieue", "banlieue-all"] };
    crd["metadata"]["labels"] = json!({"cluster.x-k8s.io/provider": "infrastructure-banlieue"});
    if crd["spec"]["group"] == "infrastructure.banlieue.io" {
        categories.push("cluster-api");
        crd["metadata"]["labels"]["cluster.x-k8s.io/v1beta2"] = "v1alpha1".into();
        // `clusterctl move` sees only kinds that have this, however they were installed.
        crd["metadata"]["labels"]["clusterctl.cluster.x-k8s.io"] = "".into();
    }
    crd["spec"]["names"]["categories"] = json!(categories);
    // A machine template cannot be edited, so one that was stored with defaults must keep getting them.
    let is_editable = crd["spec"]["group"] == "banlieue.io";
    let version = &mut crd["spec"]["versions"][0];
    if is_editable {
        drop_defaults_in_lists(
            &mut version["schema"]["openAPIV3Schema"]["properties"]["spec"],
            false,
        );
    }
    if let Value::Array(columns) = &mut version["additionalPrinterColumns"] {
        columns.push(
            json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}),
        );
    }
    schema::bound(&mut version["schema"]["openAPIV3Schema"]);
    default_to_unobserved(&mut version["schema"]["openAPIV3Schema"]);
    crd
}

#[cfg(test)]
mod tests {
    use super::*;

    fn undescribed(path: &str, schema: &Value, found: &mut Vec<String>) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let path = format!("{path}.{name}");
            if field["description"].is_null() {
                found.push(path.clone());
            }
            undescribed(&path, field, found);
            undescribed(&path, &field["items"], found);
        }
    }

    #[test]
    fn every_field_is_described() {
        let mut found = Vec::new();
        for crd in all() {
            let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
            undescribed(crd["spec"]["names"]["kind"].as_str().unwrap(), schema, &mut found);
        }
        assert_eq!(found, Vec::<String>::new());
    }
}
