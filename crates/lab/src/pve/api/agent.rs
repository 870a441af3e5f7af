//! The guest agent.

use serde_json::{Value, json};

use crate::pve::call::Call;
use crate::pve::failure::{Outcome, refuse_if};

/// Returns the VMID, if its agent can be asked.
fn reach(call: &Call, privilege: &str) -> Outcome<u32> {
    let vmid: u32 = call.required("vmid")?;
    let v9 = format!("{privilege}|VM.GuestAgent.Unrestricted");
    call.demand_on_vm(vmid, if call.is_v9() { &v9 } else { "VM.Monitor" })?;
    let config = &call.vm(vmid)?.config;
    refuse_if!(!config.has_agent(), "No QEMU guest agent configured");
    refuse_if!(!call.is_running(vmid), "VM {vmid} is not running");
    let answers = call.state.guest(vmid).agent && call.qmp_status(vmid) == Some("running");
    refuse_if!(!answers, "QEMU guest agent is not running");
    Ok(vmid)
}

pub fn read_file(call: &mut Call) -> Outcome<Value> {
    let vmid = reach(call, "VM.GuestAgent.FileRead")?;
    refuse_if!(
        !call.state.guest(vmid).reads_files,
        "Agent error: Command guest-file-open has been disabled"
    );
    let path = call.required::<String>("file")?;
    let content = call.state.guest(vmid).file.filter(|file| file.0 == path).map(|file| file.1);
    refuse_if!(
        content.is_none(),
        "Agent error: failed to open file '{path}' (mode: 'r'): No such file or directory"
    );
    Ok(json!({"content": content}))
}

pub fn interfaces(call: &mut Call) -> Outcome<Value> {
    let vmid = reach(call, "VM.GuestAgent.Audit")?;
    let config = &call.vm(vmid)?.config;
    let mut result = vec![
        interface("lo", "00:00:00:00:00:00", &[("127.0.0.1", 8), ("::1", 128)]),
        interface("docker0", "02:42:ac:11:00:01", &[("172.17.0.1", 16)]),
    ];
    for (key, nic) in config.nics() {
        let index: u32 = key.trim_start_matches("net").parse().unwrap_or(0);
        let link_local = format!("fe80::be24:11ff:{:x}:{:x}", 0xfe00 + index % 256, vmid % 65536);
        let address = format!("10.{index}.{}.{}", vmid / 250 % 256, vmid % 250 + 1);
        let mac = nic.get("macaddr").unwrap_or_default().to_lowercase();
        result.push(interface(&format!("eth{index}"), &mac, &[(&link_local, 64), (&address, 16)]));
    }
    Ok(json!({"result": result}))
}

fn interface(name: &str, mac: &str, addresses: &[(&str, u8)]) -> Value {
    let addresses = addresses.iter().map(|(address, prefix)| {
        let family = if address.contains(':') { "ipv6" } else { "ipv4" };
        json!({"ip-address": address, "ip-address-type": family, "prefix": prefix})
    });
    json!({"name": name, "hardware-address": mac, "ip-addresses": addresses.collect::<Value>()})
}
