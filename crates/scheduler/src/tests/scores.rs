use super::*;

#[test]
fn equal_domains_fill_evenly() {
    let mut world = World::new();
    assert_eq!(["1", "2", "3", "4"].map(|name| world.place(name).unwrap()), ["a", "b", "c", "a"]);
}

#[test]
fn preferred_anti_affinity_steers_and_never_blocks() {
    let mut world = World::new();
    world.set("/rules/antiAffinity", apart("rack", "preferred"));
    assert_eq!(["1", "2", "3"].map(|name| world.place(name).unwrap()), ["a", "c", "b"]);
}

#[test]
fn each_weight_alone_picks_the_domain_that_is_best_at_it() {
    let capacity = |memory, cpus, free, others| {
        json!({
            "memoryMiB": 1024, "memoryAvailableMiB": memory, "cpus": 4, "otherCPUs": 16 - cpus, "otherVMs": others,
            "storage": [{"storageClass": "gold", "totalGiB": 100, "freeGiB": free}],
        })
    };
    for (weight, best) in [("memory", "b"), ("cpu", "c"), ("storage", "b"), ("guestCount", "a")] {
        let mut world = World::new();
        let mut weights = json!({"memory": 0, "cpu": 0, "storage": 0, "guestCount": 0});
        weights[weight] = json!(1);
        world
            .set_everywhere("/spec/scheduling", json!({"memoryReserveMiB": 0, "weights": weights}))
            .set(&format!("/providers/0{CAPACITY}"), capacity(512, 8, 50, 1))
            .set(&format!("/providers/1{CAPACITY}"), capacity(900, 8, 90, 3))
            .set(&format!("/providers/2{CAPACITY}"), capacity(512, 12, 50, 2));
        assert_eq!(world.fill(1), best, "{weight}");
    }
}

#[test]
fn a_host_of_twice_the_size_takes_twice_as_many() {
    let mut world = World::new();
    world.set_everywhere(CAPACITY, json!({"memoryMiB": 12_800, "cpus": 25}));
    let places = world
        .set(&format!("/providers/1{CAPACITY}"), json!({"memoryMiB": 25_600, "cpus": 50}))
        .fill(200);
    assert!((97..=103).contains(&places.matches('b').count()), "{places}");
}

#[test]
fn a_preference_outweighs_room_unless_its_weight_is_lowered() {
    for (path, rule) in [
        ("/rules/antiAffinity", apart("rack", "preferred")),
        ("/rules/topologySpread", spread("rack", "ScheduleAnyway")),
    ] {
        for (weights, places) in [(json!({}), "acb"), (json!({"preferences": 1}), "aba")] {
            let mut world = World::new();
            world.set(path, rule.clone()).set_everywhere(
                "/spec/scheduling",
                json!({"memoryReserveMiB": 0, "weights": weights}),
            );
            world.set_everywhere(CAPACITY, json!({"memoryMiB": 12_800}));
            world.set(&format!("/providers/2{CAPACITY}"), json!({"memoryMiB": 128}));
            assert_eq!(world.fill(3), places, "{path} {weights}");
        }
    }
}
