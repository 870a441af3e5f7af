//! What a Windows guest needs to run well: Hyper-V's enlightenments, and its timers. Pure.

use crate::xml::{Element, element};

/// Those that virt-install sets.
const ENLIGHTENMENTS: [&str; 12] = [
    "relaxed",
    "vapic",
    "spinlocks",
    "vpindex",
    "runtime",
    "synic",
    "stimer",
    "frequencies",
    "tlbflush",
    "ipi",
    "evmcs",
    "avic",
];
/// Every KVM has the first few, and an older libvirt does not list what it has.
const ALWAYS_THERE: usize = 3;

/// `offered` is what the domain capabilities list.
pub fn hyperv(offered: &[String]) -> Element {
    let is_offered = |(index, name): &(usize, &str)| {
        *index < ALWAYS_THERE || offered.iter().any(|it| it == name)
    };
    element("hyperv").children(ENLIGHTENMENTS.into_iter().enumerate().filter(is_offered).map(
        |(_, name)| {
            element(name)
                .with("state", "on")
                .with_any("retries", (name == "spinlocks").then_some(8191))
        },
    ))
}

/// Windows keeps time by counting ticks, so those that it misses must be made up.
pub fn timers(is_enlightened: bool) -> Vec<Element> {
    let timer = |name, key, value| element("timer").with("name", name).with(key, value);
    let mut timers = vec![
        timer("rtc", "tickpolicy", "catchup"),
        timer("pit", "tickpolicy", "delay"),
        timer("hpet", "present", "no"),
    ];
    timers.extend(is_enlightened.then(|| timer("hypervclock", "present", "yes")));
    timers
}

/// A guest that goes to sleep would look like one that hangs.
pub fn no_sleep() -> Element {
    element("pm")
        .children(["suspend-to-mem", "suspend-to-disk"].map(|it| element(it).with("enabled", "no")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::xml::{Query, parse};

    #[test]
    fn only_what_the_host_offers_is_switched_on() {
        let text = hyperv(&["synic".into(), "reset".into(), "vpindex".into()]).to_string();
        let document = parse(&text).unwrap();
        let root = document.root_element();
        let names = Vec::from_iter(root.children().map(|it| it.tag_name().name()));
        assert_eq!(names, ["relaxed", "vapic", "spinlocks", "vpindex", "synic"]);
        assert_eq!(root.get("spinlocks@retries"), Some("8191"));
    }
}
