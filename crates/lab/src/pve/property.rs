//! The small text formats inside values: property strings, lists, sizes and identifiers.

use std::collections::BTreeMap;

use ring::rand::{SecureRandom, SystemRandom};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const TIB: u64 = 1 << 40;

const SWITCHES: &str = "backup enabled firewall iothread link_down pre-enrolled-keys replicate ro \
                        shared snapshot ssd";
const NIC_OPTIONS: &str = "bridge firewall link_down macaddr model mtu queues rate tag trunks";

/// `value,key=value`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Properties {
    /// The value of the default key: a drive's volume, or a NIC's model.
    pub head: String,
    pub options: BTreeMap<String, String>,
}

impl Properties {
    pub fn parse(text: &str, default_keys: &str) -> Self {
        let mut parsed = Self::default();
        for part in text.split(',').filter(|part| !part.trim().is_empty()) {
            match part.split_once('=') {
                None => parsed.head = part.into(),
                Some((key, value)) if among(default_keys, key) => parsed.head = value.into(),
                Some((key, value)) if among(SWITCHES, key) => {
                    parsed.set(key, boolean(value).unwrap_or(value));
                }
                Some((key, value)) => parsed.set(key, value),
            }
        }
        parsed
    }

    pub fn drive(text: &str) -> Self {
        Self::parse(text, "file volume")
    }

    pub fn nic(text: &str) -> Self {
        let mut nic = Self::parse(text, "model");
        let model = nic.options.keys().find(|key| !among(NIC_OPTIONS, key)).cloned();
        if let Some((model, mac)) = model.and_then(|model| nic.options.remove_entry(&model)) {
            nic.head = model;
            nic.set("macaddr", mac);
        }
        nic
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.options.get(key).map(String::as_str)
    }

    pub fn set(&mut self, key: &str, value: impl Into<String>) {
        self.options.insert(key.into(), value.into());
    }

    pub fn differs(&self, other: &Self, keys: &str) -> bool {
        keys.split(' ').any(|key| self.get(key) != other.get(key))
    }

    pub fn print(&self) -> String {
        let head = Some(self.head.clone()).filter(|head| !head.is_empty());
        let options = self.options.iter().map(|(key, value)| format!("{key}={value}"));
        head.into_iter().chain(options).collect::<Vec<_>>().join(",")
    }

    /// Makes up a MAC if there is none.
    pub fn print_nic(mut self) -> String {
        let mac = self.options.remove("macaddr").unwrap_or_else(|| {
            let [a, b, c] = random();
            format!("BC:24:11:{a:02X}:{b:02X}:{c:02X}")
        });
        self.head = format!("{}={mac}", self.head);
        self.print()
    }

    pub fn is_cloud_init(&self) -> bool {
        let name = self.head.rsplit([':', '/']).next().unwrap_or_default();
        let stem = name.split('.').next().unwrap_or_default();
        !self.head.contains(":iso/")
            && (stem == "cloudinit" || stem.starts_with("vm-") && stem.ends_with("-cloudinit"))
    }

    pub fn is_optical(&self) -> bool {
        self.get("media") == Some("cdrom")
    }

    /// A CD drive whose medium is not the VM's own.
    pub fn is_cd(&self) -> bool {
        self.is_optical() && !self.is_cloud_init()
    }

    pub fn storage(&self) -> Option<&str> {
        self.head.split_once(':').map(|(storage, _)| storage).filter(|id| !id.starts_with('/'))
    }
}

/// Whether a list of words has this one.
pub fn among(words: &str, word: &str) -> bool {
    words.split(' ').any(|candidate| candidate == word)
}

pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ';', ' ', '\0']).filter(|item| !item.is_empty())
}

/// Inside a property string, unlike in a form, a boolean has many spellings.
pub fn boolean(text: &str) -> Option<&'static str> {
    match &*text.to_lowercase() {
        "1" | "on" | "yes" | "true" => Some("1"),
        "0" | "off" | "no" | "false" => Some("0"),
        _ => None,
    }
}

/// `scsi` for `scsi3`.
pub fn family(key: &str) -> &str {
    key.trim_end_matches(|letter: char| letter.is_ascii_digit())
}

pub fn is_drive(key: &str) -> bool {
    matches!(family(key), "ide" | "sata" | "scsi" | "virtio" | "efidisk" | "tpmstate")
}

pub fn parse_size(text: &str) -> Option<u64> {
    let units = [('K', 1 << 10), ('M', MIB), ('G', GIB), ('T', TIB)];
    let suffixed = units.iter().find_map(|&(unit, bytes)| Some((text.strip_suffix(unit)?, bytes)));
    let (number, unit) = suffixed.unwrap_or((text, 1));
    let digits = number.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    Some((number.parse::<f64>().ok().filter(|_| digits)? * unit as f64) as u64)
}

pub fn print_size(bytes: u64) -> String {
    let units = [('T', TIB), ('G', GIB), ('M', MIB), ('K', 1 << 10)];
    match units.iter().find(|(_, size)| bytes.is_multiple_of(*size)) {
        Some((unit, size)) => format!("{}{unit}", bytes / size),
        None => bytes.to_string(),
    }
}

pub fn normal_tags(text: &str) -> String {
    let mut tags: Vec<_> = list(text).map(str::to_lowercase).collect();
    tags.sort();
    tags.dedup();
    tags.join(";")
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).ok();
    bytes
}

pub fn uuid() -> String {
    let a = hex(&random::<4>());
    let b = hex(&random::<2>());
    let c = hex(&random::<3>());
    format!("{a}-{b}-4{}-a{}-{}", &c[..3], &c[3..], hex(&random::<6>()))
}
