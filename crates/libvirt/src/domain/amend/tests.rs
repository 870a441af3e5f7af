use banlieue_api::common::Labels;

use banlieue_api::infrastructure::libvirt::NetworkSource;

use super::*;

fn spec(change: impl FnOnce(&mut LibvirtMachineSpec)) -> LibvirtMachineSpec {
    let least = serde_json::json!({"vcpus": 1, "memoryMiB": 128, "disks": [], "network": []});
    let mut spec = serde_json::from_value(least).unwrap();
    change(&mut spec);
    spec
}

/// The elements with their sorted attributes and their text, so that quotes and spaces do not count.
fn outline(text: &str) -> Vec<(String, Labels, String)> {
    let document = xml::parse(text).unwrap();
    let elements = document.descendants().filter(Node::is_element).map(|node| {
        let attributes = node.attributes().map(|it| (it.name().into(), it.value().into()));
        (node.tag_name().name().into(), attributes.collect(), node.text().unwrap_or("").into())
    });
    elements.collect()
}

#[track_caller]
fn assert_only_changes(before: &str, after: Result<String>, changes: &[(&str, &str)]) {
    let expected =
        changes.iter().fold(before.to_owned(), |text, (old, new)| text.replace(old, new));
    assert_eq!(outline(&after.unwrap()), outline(&expected));
}

#[test]
fn cpus_keep_their_threads_and_their_room_to_grow() {
    let full = "<domain><vcpu cpuset='1-7' current='2'>2</vcpu><cpu><topology sockets='1' dies='1' cores='1' threads='2'/></cpu></domain>";
    let with = |text, count| processor(text, &spec(|spec| spec.vcpus = count));
    assert_only_changes(full, with(full, 4), &[("'2'>2", "'4'>4"), ("cores='1'", "cores='2'")]);
    assert!(with(full, 3).unwrap_err().message.contains("topology"));

    let roomy = "<domain><vcpu current='2'>8</vcpu></domain>";
    assert_only_changes(roomy, with(roomy, 3), &[("'2'", "'3'")]);
}

#[test]
fn memory_keeps_its_slots_and_every_device_but_a_plain_module() {
    let plain = "<memory model='dimm'><target><size>1024</size></target></memory>";
    let before = format!(
        "<domain><maxMemory slots='4'>99999</maxMemory><memory dumpCore='off'>4096</memory>\
         <cpu><numa><cell memory='2048' memAccess='shared'/></numa></cpu><devices>{plain}\
         <memory model='nvdimm'><target><size>1024</size></target></memory></devices></domain>"
    );
    let with = |mib| memory(&before, &spec(|spec| spec.settings.memory_mib = mib));
    assert_only_changes(&before, with(8), &[(plain, ""), ("4096", "8192"), ("2048", "7168")]);
    assert!(with(1).unwrap_err().message.contains("memory devices"));
}

#[test]
fn an_interface_follows_its_class_only_if_it_is_on_that_network() {
    let before = "<domain><devices>\
        <interface type='network'><mac address='a'/><source network='old' portgroup='dmz'/></interface>\
        <interface type='network'><mac address='b'/><source network='other'/></interface></devices></domain>";
    let network = |name: &str| NetworkSource { name: name.into(), ..NetworkSource::default() };
    let port = Port { source: network("new"), ..Port::default() };
    let rewirings = ["a", "b"].map(|mac| Rewiring {
        mac: mac.into(),
        here: network("old"),
        there: port.clone(),
    });
    assert_only_changes(before, rewired(before, &rewirings), &[("'old'", "'new'")]);
    let group = |portgroup| {
        port_group(before, "a", &port, Managed { portgroup, ..Managed::default() }).unwrap()
    };
    assert_eq!([group(true), group(false)], [None, Some("dmz".into())]);
}

#[test]
fn an_ejected_drive_loses_only_its_medium() {
    let source = "<source file='/cd.iso'/><backingStore/>";
    let drive = format!(
        "<disk type='file' device='cdrom'>{source}<target dev='sdb'/><serial>cd</serial><boot order='2'/><address unit='5'/></disk>"
    );
    let domain = format!("<domain><devices>{drive}</devices></domain>");
    let ejected = with_medium(&domain, "sdb", None).map(Option::unwrap);
    assert_only_changes(&drive, ejected, &[(source, "")]);
}
