//! An admission webhook that keeps deletions waiting inside the API server.

use std::net::TcpListener;
use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};

use crate::http::{Request, Response, Service, certificates, serve};
use crate::kubectl::Kubectl;
use crate::wait_timeout;

#[derive(Default)]
struct State {
    is_in_force: bool,
    is_reached: bool,
    is_open: bool,
}

#[derive(Clone, Default)]
struct Gate(Arc<(Mutex<State>, Condvar)>);

impl Service for Gate {
    fn answer(&self, request: Request) -> Option<Response> {
        let mut review: Value = serde_json::from_slice(&request.body).ok()?;
        let asked = review["request"].take();
        let mut state = self.0.0.lock();
        state.is_in_force = true;
        if asked["dryRun"] != true {
            state.is_reached = true;
            self.0.1.notify_all();
            self.0.1.wait_while_for(&mut state, |state| !state.is_open, wait_timeout());
        }
        review["response"] = json!({"uid": asked["uid"], "allowed": true});
        let mut response =
            Response { status: 200, body: review.to_string().into(), ..Response::default() };
        response.headers.set("Content-Type", "application/json");
        Some(response)
    }
}

/// Deletes a VirtualMachine, and runs `meanwhile` after the API server has read it and before it is
/// removed. The API server waits 30 seconds at most.
pub fn delete_slowly(
    kubectl: &Kubectl,
    namespace: &str,
    name: &str,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let gate = Gate::default();
    let url = format!("https://{}", listener.local_addr()?);
    let ca = &certificates()?.ca;
    serve(listener, gate.clone())?;
    kubectl.apply(&json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": namespace},
        "webhooks": [{
            "name": "slow.lab.test",
            "clientConfig": {"url": url, "caBundle": BASE64_STANDARD.encode(ca)},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "rules": [{"apiGroups": ["banlieue.io"], "apiVersions": ["*"], "resources": ["virtualmachines"], "operations": ["DELETE"]}],
            "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
        }],
    }))?;
    let (state, changed) = &*gate.0;
    let delete = format!("delete vm/{name} --wait=false");
    // Nothing else shows when the API server has taken up a webhook.
    while !state.lock().is_in_force {
        kubectl.run(&format!("{delete} --dry-run=server"))?;
    }
    std::thread::scope(|scope| {
        let deletion = scope.spawn(|| kubectl.run(&delete));
        changed.wait_while_for(&mut state.lock(), |state| !state.is_reached, wait_timeout());
        let outcome = meanwhile();
        state.lock().is_open = true;
        changed.notify_all();
        deletion.join().map_err(|_| anyhow::anyhow!("kubectl's thread panicked"))?.and(outcome)
    })
}
