//! The formats that the schemas give only the name of.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde_json::{Value, json};

use super::validate::{Verdict, fits, property_string, require};
use crate::pve::property::{among, list, parse_size};

const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?";
const STORAGE: &str = "(?i:[a-z][a-z0-9._-]*[a-z0-9])";
const DRIVE: &str = r"(ide|sata|scsi|virtio)\d+";
const CPU_MODELS: &str = "host|max|(kvm|qemu)(32|64)|x86-64-v(2|2-AES|3|4)|486|athlon|phenom|\
    core2?duo|pentium[23]?|(custom-|Broadwell|Cascadelake|ClearwaterForest|Conroe|Cooperlake|EPYC|\
    GraniteRapids|Haswell|Icelake|IvyBridge|KnightsMill|Nehalem|Opteron_G|Penryn|SandyBridge|\
    SapphireRapids|SierraForest|Skylake|Westmere).*";

/// A format that is not known here lets anything pass.
pub fn check(name: &str, text: &str) -> Verdict {
    if let Some(item) = name.strip_suffix("-list") {
        return list(text).try_for_each(|text| check(item, text));
    }
    if let Some(keys) = keys_of(name) {
        let given = property_string(&keys, text)?;
        let model = given.get("cputype").map_or("host", String::as_str);
        return require(fits(CPU_MODELS, model), || {
            format!("Built-in cputype '{model}' is not defined (missing 'custom-' prefix?)")
        });
    }
    let volume = || fits(&format!("{STORAGE}:.+"), text);
    let (good, complaint) = match name {
        "dns-name" => (
            fits(&format!(r"({LABEL}\.)*{LABEL}"), text),
            "value does not look like a valid DNS name",
        ),
        "address" => (
            text.parse::<IpAddr>().is_ok() || check("dns-name", text).is_ok(),
            "value does not look like a valid address",
        ),
        "pve-node" => (fits(LABEL, text), "value does not look like a valid node name"),
        "pve-vmid" => (fits(r"[1-9]\d{2,8}", text), "value does not look like a valid VM ID"),
        "pve-tag" => (fits("(?i)[a-z0-9_][a-z0-9_+.-]*", text), "invalid characters in tag"),
        "pve-configid" => (fits("(?i)[a-z][a-z0-9_-]+", text), "invalid configuration ID"),
        "pve-poolid" => {
            (fits(r"[\w.-]+(/[\w.-]+){0,2}", text), "pool name contains invalid characters")
        }
        "pve-realm" => (fits(r"[A-Za-z][\w.-]+", text), "value does not look like a valid realm"),
        "pve-storage-id" => (fits(STORAGE, text), "storage ID contains illegal characters"),
        "storage-pair" => (
            fits(&format!("1|{STORAGE}(:{STORAGE})?"), text),
            "storage ID contains illegal characters",
        ),
        "pve-bridge-id" => (fits(r"[\w.-]+", text), "bridge ID contains illegal characters"),
        "pve-storage-content" => (
            among("images rootdir vztmpl iso backup snippets import none", text),
            "invalid content type",
        ),
        "pve-volume-id" => (volume(), "unable to parse volume ID"),
        "pve-volume-id-or-absolute-path" => {
            (text.starts_with('/') || volume(), "unable to parse volume ID")
        }
        "pve-volume-id-or-qm-path" => {
            (fits("none|cdrom|/.*", text) || volume(), "unable to parse volume ID")
        }
        "disk-size" => (parse_size(text).is_some(), "value does not look like a valid disk size"),
        "mac-addr" => (
            fits("(?i)[0-9a-f][02468ace](:[0-9a-f]{2}){5}", text),
            "value does not look like a valid unicast MAC address",
        ),
        "urlencoded" => (fits(r"[-%\w.!~*'()]*", text), "invalid urlencoded string"),
        "pve-hotplug-features" => (
            among("0 1", text)
                || list(text).all(|it| among("network disk cpu memory usb cloudinit", it)),
            "invalid hotplug feature",
        ),
        "pve-qm-bootdisk" => (fits(DRIVE, text), "invalid boot disk"),
        "pve-qm-bootdev" => {
            (fits(&format!(r"{DRIVE}|(net|usb|hostpci)\d+"), text), "invalid boot device")
        }
        "pve-ha-resource-or-vm-id" => (fits(r"((vm|ct):)?\d+", text), "invalid HA resource ID"),
        "pve-task-status-type" => {
            (fits("(?i)ok|error|warning|unknown", text), "invalid status type")
        }
        "pve-cpuset" => (fits(r"\d+(-\d+)?(,\d+(-\d+)?)*", text), "invalid CPU set"),
        "ipv4" => {
            (text.parse::<Ipv4Addr>().is_ok(), "value does not look like a valid IPv4 address")
        }
        "ipv6" => {
            (text.parse::<Ipv6Addr>().is_ok(), "value does not look like a valid IPv6 address")
        }
        "CIDR" => (is_cidr(text, "ipv4", 32) || is_cidr(text, "ipv6", 128), "invalid CIDR network"),
        "pve-ipv4-config" => (
            among("dhcp manual", text) || is_cidr(text, "ipv4", 32),
            "value does not look like a valid ipv4 network configuration",
        ),
        "pve-ipv6-config" => (
            among("auto dhcp manual", text) || is_cidr(text, "ipv6", 128),
            "value does not look like a valid ipv6 network configuration",
        ),
        _ => (true, ""),
    };
    require(good, || format!("{complaint} '{text}'"))
}

fn is_cidr(text: &str, family: &str, bits: u8) -> bool {
    text.split_once('/').is_some_and(|(address, prefix)| {
        check(family, address).is_ok() && prefix.parse::<u8>().is_ok_and(|prefix| prefix <= bits)
    })
}

/// The keys of a format that is a property string.
fn keys_of(name: &str) -> Option<Value> {
    let like = |pattern: &str| json!({"optional": 1, "pattern": pattern});
    let head = |pattern: &str| json!({"optional": 1, "pattern": pattern, "default_key": 1});
    let named = |format: &str| json!({"optional": 1, "format": format});
    let switch = || json!({"optional": 1, "type": "boolean"});
    Some(match name {
        "pve-qm-smbios1" => {
            let text = like("[A-Za-z0-9+/]+={0,2}");
            json!({
                "uuid": like("(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"), "base64": switch(),
                "family": text, "manufacturer": text, "product": text, "serial": text, "sku": text,
                "version": text,
            })
        }
        "pve-qm-boot" => {
            json!({"legacy": head("[acdn]{1,4}"), "order": named("pve-qm-bootdev-list")})
        }
        "pve-vm-cpu-conf" => json!({
            "cputype": head(".+"), "hidden": switch(), "flags": like(r"[+-][\w.-]+(;[+-][\w.-]+)*"),
            "hv-vendor-id": like("[a-zA-Z0-9]{1,12}"), "phys-bits": like(r"\d+|host"),
            "guest-phys-bits": like(r"\d+"),
        }),
        "pve-qm-ipconfig" => json!({
            "ip": named("pve-ipv4-config"), "ip6": named("pve-ipv6-config"),
            "gw": {"optional": 1, "format": "ipv4", "requires": "ip"},
            "gw6": {"optional": 1, "format": "ipv6", "requires": "ip6"},
        }),
        "pve-qm-cicustom" => {
            let volume = named("pve-volume-id");
            json!({"meta": volume, "network": volume, "user": volume, "vendor": volume})
        }
        "pve-startup-order" => {
            json!({"order": head(r"\d+"), "up": like(r"\d+"), "down": like(r"\d+")})
        }
        "pve-qm-watchdog" => json!({
            "model": head("i6300esb|ib700"),
            "action": like("reset|shutdown|poweroff|pause|debug|none"),
        }),
        "pve-qm-rng" => json!({
            "source": head("/dev/(u?random|hwrng)"),
            "max_bytes": like(r"\d+"), "period": like(r"\d+"),
        }),
        _ => return None,
    })
}
