//! Cluster API's machines on real hosts, with real guests.

use anyhow::Result;
use banlieue_lab::guest::Guest;
use banlieue_lab::kubectl::text;
use serde_json::{Value, json};

use super::Libvirt;
use crate::cluster_api::core::Core;
use crate::cluster_api::{ClusterBackend, ipam};
use crate::conformance::{Hypervisor, SeenVm};
use crate::facts::assert_contains;
use crate::rig::Rig;

cluster_api_suite!(Libvirt);

impl ClusterBackend for Libvirt {
    const KIND: &str = "Libvirt";

    fn sites(namespace: &str) -> Result<Vec<(Self, Value)>> {
        let site = |suffix| {
            let libvirt = Self::prepare_alone(&format!("{namespace}{suffix}"))?;
            Ok((libvirt.clone(), libvirt.spec_in_group()))
        };
        ["", "-2", "-3"].into_iter().map(site).collect()
    }

    fn vms_by_domain(&self, namespace: &str, provider: &str) -> Result<Vec<(String, SeenVm)>> {
        let vms = Self { namespace: namespace.into(), ..self.clone() }.vms()?;
        Ok(vms.into_iter().map(|vm| (provider.into(), vm)).collect())
    }

    fn provider_id(&self, provider: &str, vm: &SeenVm) -> Result<String> {
        Ok(format!("libvirt://{provider}/{}", vm.id))
    }

    fn size() -> Value {
        json!({"domainName": "same", "vcpus": 1, "disks": [{"name": "os", "sizeGiB": 1}]})
    }

    /// The pools have another name on each host.
    fn own_names() -> Value {
        json!({"network": [{"name": "lan", "source": {"kind": "bridge", "name": "br0"}, "ipam": {}}]})
    }
}

fn boot(core: &Core<Libvirt>, data: Value) -> Result<()> {
    core.stamp("node", "worker", json!({}))?;
    core.own("node", None)?;
    core.bootstrap("node", data)
}

fn guest(rig: &Rig<Libvirt>) -> Result<Guest> {
    rig.kubectl.await_condition(&rig.machine("node"), "GuestReady", "True")?;
    Ok(Guest { virsh: rig.hypervisor.host.virsh.clone(), domain: rig.seen("node")?.id })
}

#[test]
fn bootstrap_data_runs_in_debian_with_addresses_from_pools() -> Result<()> {
    let rig = Rig::<Libvirt>::new("bootstrap")?;
    let core = Core::new(&rig)?.with_cluster()?;
    let host = &rig.hypervisor.host;
    rig.hypervisor.add_image("debian.qcow2")?;
    let network = json!([ipam::interface("four", "v4"), ipam::interface("six", "v6")]);
    rig.kubectl.apply(&json!([
        rig.image_of("debian.qcow2", json!({})),
        rig.template(
            "worker",
            json!({"memoryMiB": 768, "disks": [{"name": "os", "sizeGiB": 3}], "network": network})
        ),
    ]))?;
    // kubeadm's bootstrap data begins like this, and the cluster templates use the same variable.
    let value = "## template: jinja\n#cloud-config\nwrite_files:\n- path: /run/node\n  content: '{{ ds.meta_data.provider_id }} ${VM_NAME}'\n\
                 runcmd:\n- mkdir /run/cluster-api && echo success > /run/cluster-api/bootstrap-success.complete\n";
    boot(&core, json!({"value": value, "format": "cloud-config"}))?;
    let address = host.guest_address(21);
    let gateway = host.guest_address(1);
    ipam::answer(&rig.kubectl, "node", "v4", &format!("{address}/24"), &gateway)?;
    ipam::answer(&rig.kubectl, "node", "v6", "fd00:214::21/64", "")?;

    let provider_id = text(&core.await_machine("node")?["spec"]["providerID"]);
    let guest = guest(&rig)?;
    assert_eq!(guest.await_cloud_init()?, json!([]));
    assert_eq!(
        guest.run("hostname; cat /run/cluster-api/bootstrap-success.complete /run/node")?,
        format!("node\nsuccess\n{provider_id} ${{VM_NAME}}")
    );
    let network = guest.run("ip -brief address; ip route")?;
    for expected in [&format!("{address}/24"), "fd00:214::21/64", &format!("default via {gateway}")]
    {
        assert_contains(&network, expected);
    }
    let addresses = json!(
        [&address, "fd00:214::21"].map(|address| json!({"type": "InternalIP", "address": address}))
    );
    rig.kubectl
        .await_that(&rig.machine("node"), |machine| machine["status"]["addresses"] == addresses)?;
    core.remove_machine("node")?;
    rig.assert_nothing_left()
}

#[test]
fn ignition_bootstrap_data_reaches_the_guest_unaltered() -> Result<()> {
    let rig = Rig::<Libvirt>::new("bootstrap-ignition")?;
    let core = Core::new(&rig)?.with_cluster()?;
    core.kubectl.apply(&rig.template("worker", json!({})))?;
    let value = "{\"ignition\": {\"version\": \"3.0.0\"},\r\n\"é\": \"${VM_NAME}\"}";
    boot(&core, json!({"value": value, "format": "ignition"}))?;
    assert_eq!(
        guest(&rig)?.run("cat /sys/firmware/qemu_fw_cfg/by_name/opt/com.coreos/config/raw")?,
        value
    );
    core.remove_machine("node")?;
    rig.assert_nothing_left()
}
