//! Plays the part of Cluster API's manager, one step at a time and with its rights.

use std::path::Path;
use std::sync::Mutex;

use anyhow::Result;
use banlieue_lab::kubectl::{Kubectl, has_condition, text};
use banlieue_lab::process::{poll, run};
use serde_json::{Value, json};

use super::ClusterBackend;
use crate::rig::{Rig, merged, object, secret};

/// The name of the Cluster, and of its infrastructure object.
pub const CLUSTER: &str = "shop";
pub const THE_CLUSTER: &str = "clusters.cluster.x-k8s.io/shop";
const RBAC: &str = "rbac.authorization.k8s.io";
const CRDS: [(&str, &str, &str); 4] = [
    ("cluster.x-k8s.io", "Cluster", "clusters"),
    ("cluster.x-k8s.io", "Machine", "machines"),
    ("ipam.cluster.x-k8s.io", "IPAddressClaim", "ipaddressclaims"),
    ("ipam.cluster.x-k8s.io", "IPAddress", "ipaddresses"),
];

/// Installs Cluster API's CRDs from `REFERENCE_DATA`, or else ones with the same names and no schema.
pub fn install_crds(kubectl: &Kubectl) -> Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let data = std::env::var_os("REFERENCE_DATA").filter(|folder| !folder.is_empty());
    for (group, kind, plural) in CRDS {
        let crd = format!("crd/{plural}.{group}");
        if kubectl.exists(&crd)? {
            continue;
        }
        if let Some(data) = &data {
            let file = Path::new(data).join(format!("cluster-api-crds/{group}_{plural}.yaml"));
            run(kubectl.command("create -f").arg(file))?;
        } else {
            let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
            let version = json!({"name": "v1beta2", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
            kubectl.apply(&json!({
                "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")},
                "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]},
            }))?;
        }
        kubectl.await_condition(&crd, "Established", "True")?;
        poll(|| kubectl.run(&format!("get {plural}.{group}")))?;
    }
    Ok(())
}

pub fn owner_reference(owner: &Value) -> Value {
    let metadata = &owner["metadata"];
    json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"], "controller": true})
}

pub fn core_machine(name: &str) -> String {
    format!("machines.cluster.x-k8s.io/{name}")
}

fn core_object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn reference(kind: &str, name: &str) -> Value {
    json!({"apiGroup": "infrastructure.banlieue.io", "kind": kind, "name": name})
}

pub struct Core<'a, H: ClusterBackend> {
    pub rig: &'a Rig<H>,
    /// Has Cluster API's own kinds and Secrets, and beyond that only what the chart aggregates.
    pub kubectl: Kubectl,
}

impl<'a, H: ClusterBackend> Core<'a, H> {
    pub fn new(rig: &'a Rig<H>) -> Result<Self> {
        install_crds(&rig.kubectl)?;
        let named = |kind, name| json!({"apiVersion": format!("{RBAC}/v1"), "kind": kind, "metadata": {"name": name}});
        let labels = json!({"cluster.x-k8s.io/aggregate-to-manager": "true"});
        let rules = json!([
            {"apiGroups": ["cluster.x-k8s.io", "ipam.cluster.x-k8s.io"], "resources": ["*"], "verbs": ["*"]},
            {"apiGroups": [""], "resources": ["secrets"], "verbs": ["*"]},
        ]);
        let binding = json!({
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "capi-aggregated"},
            "subjects": [{"kind": "ServiceAccount", "name": "capi", "namespace": rig.name}],
        });
        rig.kubectl.apply(&json!([
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "capi"}},
            merged(named("ClusterRole", "capi-own"), json!({"metadata": {"labels": labels}, "rules": rules})),
            merged(named("ClusterRole", "capi-aggregated"), json!({"aggregationRule": {"clusterRoleSelectors": [{"matchLabels": labels}]}})),
            merged(named("RoleBinding", "capi"), binding),
        ]))?;
        let kubectl = Kubectl::new(rig.installation.kubeconfig_of(&rig.name, "capi")?);
        poll(|| kubectl.run(&format!("get secrets,{}", H::MACHINE)))?;
        Ok(Self { rig, kubectl })
    }

    pub fn infra_cluster(&self) -> String {
        format!("{}clusters/{CLUSTER}", H::BACKEND)
    }

    pub fn create(&self, object: &Value) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl.send("create -o json", object)?)?)
    }

    /// Creates the Cluster and its infrastructure object, and does not wait.
    pub fn begin_cluster(&self, spec: Value) -> Result<()> {
        let kind = format!("{}Cluster", H::KIND);
        let cluster = self.create(&core_object(
            "Cluster",
            CLUSTER,
            json!({"infrastructureRef": reference(&kind, CLUSTER)}),
        ))?;
        let metadata = json!({"metadata": {"ownerReferences": [owner_reference(&cluster)]}});
        self.create(&merged(object(&kind, CLUSTER, spec), metadata)).map(drop)
    }

    /// Waits for the infrastructure, and tells the Cluster. Returns the infrastructure's status.
    pub fn finish_cluster(&self) -> Result<Value> {
        let is_provisioned =
            |infra: &Value| infra["status"]["initialization"]["provisioned"] == true;
        let mut infra = self.kubectl.await_that(&self.infra_cluster(), is_provisioned)?;
        let status = json!({"initialization": {"infrastructureProvisioned": true}, "failureDomains": infra["status"]["failureDomains"]});
        self.kubectl
            .patch(&format!("{THE_CLUSTER} --subresource=status"), &json!({"status": status}))?;
        Ok(infra["status"].take())
    }

    pub fn with_cluster(self) -> Result<Self> {
        self.begin_cluster(json!({"controlPlaneEndpoint": {"host": "shop.test", "port": 6443}}))?;
        self.finish_cluster().map(|_| self)
    }

    pub fn set_paused(&self, paused: bool) -> Result<()> {
        self.kubectl.patch(THE_CLUSTER, &json!({"spec": {"paused": paused}}))
    }

    /// Creates our machine from a template. It has no owner yet.
    pub fn stamp(&self, name: &str, template: &str, labels: Value) -> Result<()> {
        let mut found = self.kubectl.get(&format!("{}machinetemplates/{template}", H::BACKEND))?;
        let machine =
            object(&format!("{}Machine", H::KIND), name, found["spec"]["template"]["spec"].take());
        let labels = merged(json!({"cluster.x-k8s.io/cluster-name": CLUSTER}), labels);
        let metadata = json!({"labels": labels, "annotations": {"cluster.x-k8s.io/cloned-from-name": template}});
        self.create(&merged(machine, json!({"metadata": metadata}))).map(drop)
    }

    /// Creates the Machine for a stamped machine, with the same labels.
    pub fn own(&self, name: &str, failure_domain: Option<&str>) -> Result<()> {
        let spec = json!({
            "clusterName": CLUSTER, "infrastructureRef": reference(&format!("{}Machine", H::KIND), name),
            "bootstrap": {"configRef": {"apiGroup": "bootstrap.cluster.x-k8s.io", "kind": "KubeadmConfig", "name": name}},
        });
        let machine =
            core_object("Machine", name, merged(spec, json!({"failureDomain": failure_domain})));
        let labels = self.kubectl.get(&self.rig.machine(name))?["metadata"]["labels"].take();
        self.take_ownership(
            &self.create(&merged(machine, json!({"metadata": {"labels": labels}})))?,
        )
    }

    pub fn take_ownership(&self, machine: &Value) -> Result<()> {
        let ours = self.rig.machine(&text(&machine["metadata"]["name"]));
        self.kubectl
            .patch(&ours, &json!({"metadata": {"ownerReferences": [owner_reference(machine)]}}))
    }

    /// Does what a bootstrap provider would.
    pub fn bootstrap(&self, name: &str, data: Value) -> Result<()> {
        let marks = json!({"type": "cluster.x-k8s.io/secret", "metadata": {"labels": {"cluster.x-k8s.io/cluster-name": CLUSTER}}});
        self.kubectl.apply(&merged(secret(name, data), marks))?;
        self.kubectl
            .patch(&core_machine(name), &json!({"spec": {"bootstrap": {"dataSecretName": name}}}))
    }

    pub fn add_machine(
        &self,
        name: &str,
        template: &str,
        labels: Value,
        failure_domain: Option<&str>,
    ) -> Result<()> {
        self.stamp(name, template, labels)?;
        self.own(name, failure_domain)?;
        self.bootstrap(name, json!({"value": "#cloud-config\n", "format": "cloud-config"}))
    }

    /// Waits until our machine is provisioned, copies its providerID as core does, and gives it.
    pub fn await_machine(&self, name: &str) -> Result<Value> {
        let ours = self.kubectl.await_that(&self.rig.machine(name), |machine| {
            machine["status"]["initialization"]["provisioned"] == true
                && has_condition(machine, "Ready", "True")
        })?;
        self.kubectl.patch(
            &core_machine(name),
            &json!({"spec": {"providerID": ours["spec"]["providerID"]}}),
        )?;
        Ok(ours)
    }

    pub fn await_reason(&self, name: &str, reason: &str) -> Result<String> {
        self.kubectl.await_condition(&self.rig.machine(name), "Ready", reason)
    }

    /// A Machine that is deleted stays, by its finalizer, until core has deleted ours and seen it go.
    pub fn remove_machine(&self, name: &str) -> Result<()> {
        let machine = core_machine(name);
        let hold = |held| json!({"metadata": {"finalizers": held}});
        self.kubectl.patch(&machine, &hold(json!(["machine.cluster.x-k8s.io"])))?;
        self.kubectl.run(&format!("delete {machine} --wait=false"))?;
        self.kubectl.delete(&self.rig.machine(name))?;
        self.kubectl.patch(&machine, &hold(Value::Null))?;
        self.kubectl.delete(&format!("secret/{name}"))
    }
}
