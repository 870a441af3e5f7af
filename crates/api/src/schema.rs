//! Validation that fields share, as transforms of their schemas.

use schemars::Schema;
use serde_json::{Value, json};

use crate::pool::{LIFECYCLE_KEYS, REQUEST_KEYS, RESERVED_PREFIX};

pub fn add_rule(schema: &mut Schema, rule: &str, message: &str) {
    let rules = schema.ensure_object().entry("x-kubernetes-validations").or_insert(json!([]));
    if let Value::Array(rules) = rules {
        rules.push(json!({"rule": rule, "message": message}));
    }
}

pub fn rule(rule: &'static str, message: &'static str) -> impl FnMut(&mut Schema) {
    move |schema| add_rule(schema, rule, message)
}

fn text(schema: &mut Schema, max_length: usize, pattern: &str, message: &str) {
    schema.insert("maxLength".into(), max_length.into());
    add_rule(schema, &format!("self.matches(r'{pattern}')"), message);
}

pub fn object_name(schema: &mut Schema) {
    let pattern = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";
    text(schema, 253, pattern, "must be an object's name: lower-case letters, digits, '-' and '.'");
}

/// The name of a disk or an interface. It ends up in file names.
pub fn device_name(schema: &mut Schema) {
    let message = "must be letters, digits, '-', '_' and '.', starting with a letter or digit";
    text(schema, 63, r"^[A-Za-z0-9][-A-Za-z0-9_.]*$", message);
}

/// A user in a guest.
pub fn user_name(schema: &mut Schema) {
    let message = "must be letters, digits and '_', and after the first also '-' and '.'";
    text(schema, 32, r"^[A-Za-z0-9_][-A-Za-z0-9_.]*$", message);
}

pub fn dns_domain(schema: &mut Schema) {
    let pattern = r"^[A-Za-z0-9_][-A-Za-z0-9_]*(\.[A-Za-z0-9_][-A-Za-z0-9_]*)*\.?$";
    text(schema, 253, pattern, "must be a DNS domain, such as example.com");
}

pub fn mac_address(schema: &mut Schema) {
    let pattern = r"^[0-9A-Fa-f][02468ACEace](:[0-9A-Fa-f]{2}){5}$";
    text(schema, 17, pattern, "must be a unicast MAC address, such as 52:54:00:12:34:56");
}

pub fn checksum(schema: &mut Schema) {
    let message = "must be 'sha256:' and 64 hex digits, or 'sha512:' and 128";
    text(schema, 135, r"^(sha256:[0-9A-Fa-f]{64}|sha512:[0-9A-Fa-f]{128})$", message);
}

pub fn file_checksum(schema: &mut Schema) {
    let message = "must be a SHA-256 of 64 hex digits or a SHA-512 of 128, or the http(s) URL of a file that lists it";
    let digest = "(sha256:)?[0-9A-Fa-f]{64}|(sha512:)?[0-9A-Fa-f]{128}";
    text(schema, 1024, &format!(r"^({digest}|https?://[^\s/@?#]+[/?]\S*)$"), message);
}

/// One of Kubernetes' own types, which the API server checks where it is used.
pub fn any_object(_: &mut schemars::SchemaGenerator) -> Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub fn endpoint(schema: &mut Schema) {
    let host = r"([-A-Za-z0-9._]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?";
    let remote =
        format!(r"((https|qemu|qemu\+tcp|qemu\+tls)://|qemu\+ssh://([-A-Za-z0-9._]+@)?){host}");
    let message = "must be a URL with no password or fragment, such as https://HOST:8006, \
                   qemu+ssh://USER@HOST/system, qemu+tls://HOST/system or qemu:///system";
    text(schema, 1024, &format!(r"^(qemu(\+unix)?:///[^\s#]+|{remote}([/?][^\s#]*)?)$"), message);
}

/// Another host's libvirtd opens it, and parameters such as `command` would run programs there.
pub fn peer_uri(schema: &mut Schema) {
    let pattern = r"^qemu(\+tcp|\+tls|\+ssh)?://([A-Za-z0-9_][-A-Za-z0-9._]*@)?([A-Za-z0-9_][-A-Za-z0-9._]*|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?/system$";
    text(schema, 512, pattern, "must be a URI with no parameters, such as qemu+tls://HOST/system");
}

pub fn https_endpoint(schema: &mut Schema) {
    let pattern = r"^https://([-A-Za-z0-9._]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[^\s#?]*)?$";
    text(schema, 512, pattern, "must be a URL such as https://HOST:8006");
}

pub fn web_endpoint(schema: &mut Schema) {
    let pattern =
        r"^https?://([-A-Za-z0-9._]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[-A-Za-z0-9._/]*)?$";
    text(schema, 512, pattern, "must be a URL such as https://s3.example.com");
}

pub fn bucket(schema: &mut Schema) {
    let message = "must be a name of letters, digits, dots and dashes, with no slash";
    text(schema, 255, "^[A-Za-z0-9][-A-Za-z0-9._]*$", message);
}

pub fn cpu_model(schema: &mut Schema) {
    let message = "must be a CPU model's name, such as host or x86-64-v3";
    text(schema, 63, r"^[A-Za-z0-9][-A-Za-z0-9_.]*$", message);
}

pub fn tag(schema: &mut Schema) {
    let message = "must be letters, digits and '_', and after the first also '-', '+' and '.'";
    text(schema, 63, r"^[A-Za-z0-9_][-A-Za-z0-9_+.]*$", message);
}

/// The name of a node, a storage or a bridge. It ends up in paths and property strings.
pub fn proxmox_id(schema: &mut Schema) {
    let message = "must be letters, digits, '-', '_' and '.', starting with a letter or digit";
    text(schema, 128, r"^[A-Za-z0-9][-A-Za-z0-9_.]*$", message);
}

/// As Proxmox allows them.
pub fn security_groups(schema: &mut Schema) {
    fn name(schema: &mut Schema) {
        let message =
            "must be a security group's name: a letter, then 1 to 17 letters, digits, '-' and '_'";
        text(schema, 18, r"^[A-Za-z][-A-Za-z0-9_]+$", message);
    }
    schema.ensure_object().entry("maxItems").or_insert(16.into());
    each(name)(schema);
}

pub fn proxmox_pool(schema: &mut Schema) {
    let pattern = r"^[-A-Za-z0-9_.]+(/[-A-Za-z0-9_.]+){0,2}$";
    text(schema, 255, pattern, "must be a resource pool's name, such as apps or team/apps");
}

/// Proxmox runs smaller VMs than the other backends.
pub fn proxmox_machine_settings(schema: &mut Schema) {
    if let Some(minimum) = schema.pointer_mut("/properties/memoryMiB/minimum") {
        *minimum = 16.into();
    }
}

pub fn ip_address(schema: &mut Schema) {
    schema.insert("maxLength".into(), 45.into());
    add_rule(schema, "isIP(self)", "must be an IP address with no prefix, such as 192.0.2.10");
}

pub fn cidr(schema: &mut Schema) {
    schema.insert("maxLength".into(), 49.into());
    add_rule(
        schema,
        "isCIDR(self)",
        "must be an address range, such as 192.0.2.0/24 or 2001:db8::/64",
    );
}

pub fn ip_addresses(schema: &mut Schema) {
    schema.insert("maxItems".into(), 16.into());
    each(ip_address)(schema);
}

pub fn each(transform: fn(&mut Schema)) -> impl FnMut(&mut Schema) {
    move |schema| {
        if let Some(Ok(items)) = schema.get_mut("items").map(<&mut Schema>::try_from) {
            transform(items);
        }
    }
}

/// For a list whose order matters, so that it cannot be merge-keyed.
pub fn unique_names(schema: &mut Schema) {
    let rule = "self.all(a, self.exists_one(b, a.name == b.name))";
    add_rule(schema, rule, "two entries have the same name; give each its own");
}

/// For the labels or annotations in a template, which a controller copies under its own rights.
pub fn no_reserved_keys(schema: &mut Schema) {
    let rule =
        format!("self.all(key, !key.startsWith('{RESERVED_PREFIX}') || key in {REQUEST_KEYS:?})");
    add_rule(schema, &rule, "keys under banlieue.io/ are for banlieue's own records; remove them");
}

pub fn no_lifecycle_keys(schema: &mut Schema) {
    let message = format!(
        "these would keep a VM from being destroyed; remove {}",
        LIFECYCLE_KEYS.join(" and ")
    );
    add_rule(schema, &format!("self.all(key, !(key in {LIFECYCLE_KEYS:?}))"), &message);
}

pub fn keyed_by(keys: &'static [&'static str]) -> impl FnMut(&mut Schema) {
    move |schema| {
        schema.insert("x-kubernetes-list-type".into(), "map".into());
        schema.insert("x-kubernetes-list-map-keys".into(), json!(keys));
    }
}

pub fn quantities(schema: &mut Schema) {
    let number = r"^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][-+]?[0-9]+)?$";
    let quantity = json!({"x-kubernetes-int-or-string": true, "pattern": number});
    schema.insert("additionalProperties".into(), quantity);
}

/// Gives every string, list, map and integer a bound, unless it states its own.
pub fn bound(schema: &mut Value) {
    let Value::Object(node) = schema else { return };
    let free_text = !node.contains_key("enum") && !node.contains_key("format");
    match node.get("type").and_then(Value::as_str) {
        Some("string") if free_text => drop(node.entry("maxLength").or_insert(1024.into())),
        Some("array") => drop(node.entry("maxItems").or_insert(256.into())),
        Some("object") if node.contains_key("additionalProperties") => {
            node.entry("maxProperties").or_insert(128.into());
        }
        // Kubernetes knows no unsigned formats.
        Some("integer") if node.get("format") != Some(&json!("int64")) => {
            node.insert("format".into(), "int32".into());
            node.entry("maximum").or_insert(i32::MAX.into());
        }
        _ => {}
    }
    for (key, child) in node {
        match (key.as_str(), child) {
            ("properties", Value::Object(properties)) => properties.values_mut().for_each(bound),
            ("items" | "additionalProperties", child) => bound(child),
            _ => {}
        }
    }
}
