//! Random histories, judged by a model that works everything out anew by brute force.

use std::collections::BTreeMap;

use banlieue_api::vm::AffinityMode;
use fastrand::Rng;

use super::*;

const SEEDS: u64 = 60;
const STEPS: usize = 120;
const SHARED_GIB: u32 = 120;

struct Host {
    name: String,
    rack: String,
    cpus: u32,
    memory_mib: u32,
}

struct History {
    rng: Rng,
    hosts: Vec<Host>,
    provider_infos: Vec<ProviderInfo>,
    class: VMClassSpec,
    image: VMImage,
    cluster_state: ClusterState,
    /// Each with its host's index.
    placed: BTreeMap<String, (usize, Arc<VmInfo>)>,
    waiting: BTreeMap<String, (Wait, Arc<VmInfo>)>,
    woken_and_placed: usize,
}

impl Host {
    fn zone(&self, key: &str) -> &str {
        if key == "rack" { &self.rack } else { &self.name }
    }
}

impl History {
    fn new(seed: u64) -> Self {
        let (mut rng, mut world) = (Rng::with_seed(seed), World::new());
        let host = |number| Host {
            name: format!("host{number}"),
            rack: rng.u8(0..3).to_string(),
            cpus: rng.u32(1..5),
            memory_mib: rng.u32(256..4096),
        };
        let hosts: Vec<_> = (0..6).map(host).collect();
        let domain = |host: &Host| {
            json!({
                "name": host.name, "labels": {"rack": host.rack, "host": host.name},
                "attributes": {"availableStorageClasses": ["gold"], "availableNetworkClasses": ["lan"], "capacity": {
                    "cpus": host.cpus, "memoryMiB": host.memory_mib + 100, "memoryAvailableMiB": host.memory_mib,
                    "storage": [{"storageClass": "gold", "totalGiB": SHARED_GIB, "freeGiB": SHARED_GIB, "shared": true}],
                }},
            })
        };
        world.set("/providers/0/status/failureDomains", hosts.iter().map(domain).collect());
        let tenants = json!({"matchExpressions": [{"key": "name", "operator": "Exists"}]});
        world.set("/providers/0/spec/namespaceSelector", tenants);
        let part = |path| world.objects.pointer(path).unwrap().clone();
        let provider = Arc::new(from_value(part("/providers/0")).unwrap());
        let provider_infos = vec![ProviderInfo { provider, backend: "libvirt".into() }];
        let mut cluster_state = ClusterState::default();
        cluster_state.set_provider_infos(provider_infos.clone(), Vec::new());
        let (class, image) =
            (from_value(part("/class")).unwrap(), from_value(part("/image")).unwrap());
        let (placed, waiting) = Default::default();
        Self {
            rng,
            hosts,
            provider_infos,
            class,
            image,
            cluster_state,
            placed,
            waiting,
            woken_and_placed: 0,
        }
    }

    fn any_vm_info(&mut self, name: String) -> VmInfo {
        let rng = &mut self.rng;
        let rules = |rng: &mut Rng| -> Vec<Value> {
            let count = rng.usize(0..5).saturating_sub(2);
            let rule = |_| {
                let app = rng.u8(0..4).to_string();
                let selector = match rng.u8(0..3) {
                    0 => json!({"matchLabels": {"app": app}}),
                    1 => json!({"matchLabels": {"app": app, "tier": "0"}}),
                    _ => {
                        json!({"matchExpressions": [{"key": "app", "operator": "In", "values": [app]}]})
                    }
                };
                let (key, mode) =
                    (rng.choice(["rack", "host"]), rng.choice(["required", "preferred"]));
                json!({"labelSelector": selector, "topologyKey": key, "mode": mode, "maxSkew": rng.u8(1..3)})
            };
            (0..count).map(rule).collect()
        };
        let rules =
            from_value(json!({"antiAffinity": rules(rng), "topologySpread": rules(rng)})).unwrap();
        let address =
            (rng.u8(0..4) == 0).then(|| ("lan".into(), format!("10.0.0.{}", rng.u8(1..4))));
        VmInfo {
            namespace: if rng.u8(0..3) == 0 { "guest" } else { "team" }.into(),
            labels: from_value(
                json!({"app": rng.u8(0..4).to_string(), "tier": rng.u8(0..2).to_string()}),
            )
            .unwrap(),
            size: Size {
                max_cpus: None,
                cpus: rng.u32(1..4),
                memory_mib: rng.u32(128..1024),
                disks: vec![("gold".into(), rng.u32(1..12))],
            },
            addresses: address.into_iter().collect(),
            volumes: Vec::new(),
            volume_locations: Vec::new(),
            is_highly_available: false,
            restart_priority: Default::default(),
            rules,
            name,
        }
    }

    /// The model.
    fn may_go(&self, vm_info: &VmInfo, host: &Host) -> bool {
        let others: Vec<_> =
            self.placed.values().map(|(index, other)| (&self.hosts[*index], &**other)).collect();
        let beside = |key: &str, zone: &str| -> Vec<&VmInfo> {
            others
                .iter()
                .filter(|(own, _)| own.zone(key) == zone)
                .map(|(_, other)| *other)
                .collect()
        };
        let on_host = [beside("host", &host.name), vec![vm_info]].concat();
        let disks =
            others.iter().map(|(_, other)| *other).chain([vm_info]).map(|vm| vm.size.disks[0].1);
        let has_room = on_host.iter().map(|vm| vm.size.cpus).sum::<u32>() <= host.cpus * 4
            && on_host.iter().map(|vm| vm.size.memory_mib).sum::<u32>() <= host.memory_mib
            && disks.sum::<u32>() <= SHARED_GIB * 9 / 10;
        let conflicts = others.iter().any(|(own, other)| {
            let forbids = |one: &VmInfo, other: &VmInfo| {
                one.rules.anti_affinity.iter().any(|rule| {
                    rule.mode == AffinityMode::Required
                        && one.namespace == other.namespace
                        && rule.label_selector.matches(&other.labels)
                        && own.zone(&rule.topology_key) == host.zone(&rule.topology_key)
                })
            };
            forbids(vm_info, other)
                || forbids(other, vm_info)
                || (!vm_info.addresses.is_empty() && other.addresses == vm_info.addresses)
        });
        let is_even = vm_info.rules.topology_spread.iter().all(|rule| {
            let (key, matches) = (&rule.topology_key, |vm: &VmInfo| {
                vm.namespace == vm_info.namespace && rule.label_selector.matches(&vm.labels)
            });
            let count = |host: &Host| {
                beside(key, host.zone(key)).into_iter().filter(|vm| matches(vm)).count()
            };
            count(host) + usize::from(matches(vm_info))
                <= self.hosts.iter().map(count).min().unwrap() + rule.max_skew as usize
        });
        has_room && !conflicts && is_even
    }

    fn decide(
        &self,
        vm_info: &Arc<VmInfo>,
        cluster_state: &ClusterState,
    ) -> Result<Place, Unschedulable> {
        let request = Request {
            vm_info,
            class: &self.class,
            origin: Origin::Image(&self.image),
            refused_by: &[],
        };
        place(&request, &cluster_state.view(&namespace(&vm_info.namespace))).map(Candidate::place)
    }

    /// What a new leader would have, after hearing of the VMs in any order.
    fn rebuilt(&mut self) -> ClusterState {
        let (mut cluster_state, mut placed_vms) =
            (ClusterState::default(), Vec::from_iter(self.cluster_state.placed_vms().cloned()));
        placed_vms.sort_by_key(|placed_vm| placed_vm.vm_info.name.clone());
        self.rng.shuffle(&mut placed_vms);
        placed_vms
            .into_iter()
            .for_each(|placed_vm| cluster_state.insert(&placed_vm.vm_info.name.clone(), placed_vm));
        cluster_state.set_provider_infos(self.provider_infos.clone(), Vec::new());
        cluster_state
    }

    fn try_to_place(&mut self, vm_info: Arc<VmInfo>) -> bool {
        let (name, rebuilt) = (vm_info.name.clone(), self.rebuilt());
        let [decision, anew] = [&self.cluster_state, &rebuilt]
            .map(|cluster_state| self.decide(&vm_info, cluster_state));
        assert_eq!(
            decision.as_ref().map_err(|unschedulable| &unschedulable.problem),
            anew.as_ref().map_err(|unschedulable| &unschedulable.problem)
        );
        let place = match decision {
            Ok(place) => place,
            Err(unschedulable) => {
                self.waiting.insert(name, (unschedulable.wait, vm_info));
                return false;
            }
        };
        let index = self.hosts.iter().position(|host| host.name == place.domain).unwrap();
        assert!(self.may_go(&vm_info, &self.hosts[index]), "{vm_info:?} may not go to {place:?}");
        self.placed.insert(name.clone(), (index, vm_info.clone()));
        let placed_vm = PlacedVm { place, vm_info, is_leaving: false };
        // Once as it is reserved, and once as a watch shows it.
        (0..2).for_each(|_| self.cluster_state.insert(&name, placed_vm.clone()));
        self.wake(&PlacementChange { before: None, after: Some(placed_vm) });
        true
    }

    fn wake(&mut self, change: &PlacementChange) {
        let woken: Vec<_> = self
            .waiting
            .extract_if(.., |_, (wait, _)| wait.may_end_with(change, &self.cluster_state))
            .collect();
        for (_, (_, vm_info)) in woken {
            self.woken_and_placed += usize::from(self.try_to_place(vm_info));
        }
    }

    fn step(&mut self, number: usize) {
        match self.rng.u8(0..10) {
            0 => {
                self.cluster_state = self.rebuilt();
                for (_, vm_info) in std::mem::take(&mut self.waiting).into_values() {
                    assert!(!self.try_to_place(vm_info), "a restart changed an answer");
                }
            }
            1..5 => {
                let Some(name) = self.rng.choice(self.placed.keys()).cloned() else { return };
                let (_, vm_info) = self.placed.remove(&name).unwrap();
                let before = self.cluster_state.remove(&vm_info.namespace, &name);
                self.wake(&PlacementChange { before, after: None });
            }
            _ => {
                let vm_info = self.any_vm_info(format!("vm{number}"));
                self.try_to_place(Arc::new(vm_info));
            }
        }
    }
}

#[test]
fn no_history_breaks_a_rule_exceeds_capacity_or_leaves_a_vm_waiting_that_fits() {
    let mut woken_and_placed = 0;
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut history = History::new(seed);
        for number in 0..STEPS {
            history.step(number);
            for (_, vm_info) in history.waiting.values() {
                assert!(
                    !history.hosts.iter().any(|host| history.may_go(vm_info, host)),
                    "{vm_info:?} was not woken"
                );
            }
        }
        woken_and_placed += history.woken_and_placed;
    }
    assert!(woken_and_placed > SEEDS as usize, "the histories are too easy");
}

#[test]
fn a_departure_wakes_only_those_it_stood_in_the_way_of() {
    let mut world = World::new();
    world.set_everywhere(CAPACITY, json!({"memoryMiB": 128})).fill(3);
    world.set("/rules/providerSelector", json!({"matchLabels": {"site": "b"}}));
    let wait = world
        .ask("waiting", |request, cluster_state| place(request, cluster_state).map(drop))
        .unwrap_err()
        .wait;
    let wakes = ["0", "1", "2"].map(|name| {
        let change =
            PlacementChange { before: world.cluster_state.remove("team", name), after: None };
        wait.may_end_with(&change, &world.cluster_state)
    });
    assert_eq!(wakes, [false, true, false]);
}
