use k8s_openapi::api::core::v1::ConfigMap;

use super::*;

/// A queue in which the object's last reconcile has failed, and the next is far off.
fn failing() -> (Waker<ConfigMap>, ObjectRef<ConfigMap>) {
    let waker = Waker(Shared::new("test", Gauge::default()));
    let key = crate::key("a", "b");
    waker.0.state.lock().entries.entry(key.clone()).or_default().failures = 20;
    waker.0.end(key.clone(), None);
    (waker, key)
}

fn version(number: &str) -> ConfigMap {
    let metadata = serde_json::json!({"namespace": "a", "name": "b", "resourceVersion": number});
    serde_json::from_value(serde_json::json!({"metadata": metadata})).unwrap_or_default()
}

fn begins(waker: &Waker<ConfigMap>, cached: &str) -> bool {
    let store = Store::default();
    store.insert(Arc::new(version(cached)));
    waker.0.begin(&store, DEFAULT_DEADLINE).is_some()
}

#[test]
fn a_version_that_we_have_written_over_is_not_reconciled() {
    let (waker, key) = failing();
    waker.wrote(&version("1"), &version("2"));
    waker.wrote(&version("2"), &version("2"));
    waker.wake(key.clone());
    assert!(!begins(&waker, "1"));
    waker.enqueue(key.clone());
    assert!(begins(&waker, "2"));
    waker.0.end(key, Some(Next::OnChange));
    assert!(waker.0.state.lock().entries.is_empty());
}

#[test]
fn only_a_wake_cuts_the_back_off_short() {
    let (waker, key) = failing();
    waker.enqueue(key.clone());
    assert!(!begins(&waker, "1"));
    waker.wake(key.clone());
    assert_eq!(waker.0.depth.get(), 1);
    assert!(begins(&waker, "1"));
    assert_eq!(waker.0.depth.get(), 0);
}

#[test]
fn an_object_that_is_woken_during_its_reconcile_runs_again_afterwards() {
    let (waker, key) = failing();
    waker.wake(key.clone());
    assert!(begins(&waker, "1"));
    waker.wake(key.clone());
    assert!(!begins(&waker, "2"));
    waker.0.end(key, Some(Next::After(LONGEST_RETRY)));
    assert!(begins(&waker, "2"));
}

#[test]
fn namespaces_take_turns_and_each_keeps_its_order() {
    let waker = Waker::<ConfigMap>(Shared::new("test", Gauge::default()));
    let store = Store::default();
    for name in ["a3", "a1", "a2", "a4", "b1", "c1", "b2", "a3"] {
        let metadata = serde_json::json!({"namespace": name[..1], "name": name});
        store.insert(Arc::new(
            serde_json::from_value(serde_json::json!({"metadata": metadata})).unwrap(),
        ));
        waker.wake(crate::key(&name[..1], name));
    }
    let begun = std::iter::from_fn(|| waker.0.begin(&store, DEFAULT_DEADLINE));
    let names = Vec::from_iter(begun.map(|(key, _)| key.name));
    assert_eq!(names, ["a3", "b1", "c1", "a1", "b2", "a2", "a4"]);
}

#[test]
fn an_overdue_reconcile_fails_the_liveness_check() {
    let (waker, key) = failing();
    waker.wake(key.clone());
    assert!(begins(&waker, "1"));
    assert_eq!(waker.0.fault(), None);
    waker.0.state.lock().entries.get_mut(&key).unwrap().overdue_at =
        Some(Instant::now() - FIRST_RETRY);
    assert!(waker.0.fault().is_some());
}

#[test]
fn back_off_grows_to_its_cap() {
    assert!(back_off(1, LONGEST_RETRY) <= FIRST_RETRY);
    assert!((LONGEST_RETRY / 2..=LONGEST_RETRY).contains(&back_off(u32::MAX, LONGEST_RETRY)));
}
