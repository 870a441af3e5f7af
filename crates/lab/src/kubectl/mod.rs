//! kubectl, as a user runs it.

mod arguments;
mod kinds;
mod requests;
mod server;
mod watch;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub use self::kinds::Kind;
use self::requests::Requests;
pub use self::server::{Kubeconfig, Server, WatchStream};
pub use self::watch::Watch;
use crate::process::feed;
use crate::wait_timeout;

/// `words` and `what` are split at white space.
#[derive(Clone)]
pub struct Kubectl<S = Kubeconfig> {
    server: S,
    namespace: Option<String>,
}

impl Kubectl {
    pub fn new(kubeconfig: PathBuf) -> Self {
        Self::on(Kubeconfig(kubeconfig))
    }

    pub fn kubeconfig(&self) -> &Path {
        &self.server.0
    }

    pub fn command(&self, words: &str) -> Command {
        self.with_words(self.server.kubectl(), words)
    }
}

impl<S: Server> Kubectl<S> {
    pub fn on(server: S) -> Self {
        Self { server, namespace: None }
    }

    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self.clone() }
    }

    fn with_words(&self, mut command: Command, words: &str) -> Command {
        command.args(self.namespace.iter().map(|namespace| format!("--namespace={namespace}")));
        command.args(words.split_whitespace());
        command
    }

    fn requests(&self) -> Result<Requests<'_, S>> {
        let namespace =
            self.namespace.clone().map_or_else(|| self.server.default_namespace(), Ok)?;
        Ok(Requests::new(&self.server, namespace))
    }

    /// Makes a command's requests directly. If that fails before it has changed anything, as for a
    /// flag that only the program has, `by_program` gets the program with these `words`.
    fn execute<T>(
        &self,
        words: &str,
        directly: impl FnOnce(&Requests<S>) -> Result<T>,
        by_program: impl FnOnce(&mut Command) -> Result<T>,
    ) -> Result<T> {
        let requests = self.requests()?;
        directly(&requests).or_else(|error| match self.server.program() {
            Some(program) if !requests.has_written() => {
                by_program(&mut self.with_words(program, words))
            }
            _ => Err(anyhow::anyhow!("kubectl {words} failed: {error:#}")),
        })
    }

    /// Returns what the program printed, if it had to be run.
    pub fn run(&self, words: &str) -> Result<String> {
        let directly = |requests: &Requests<S>| requests.run(words).map(|()| String::new());
        self.execute(words, directly, |program| feed(program, b""))
    }

    /// Runs a command that takes `-f`, on one object or an array of them.
    pub fn send(&self, words: &str, objects: &Value) -> Result<String> {
        // Without `--server-side`, an `apply` is one that only the program can do.
        let verb = if words == "apply" { "client-side apply" } else { words };
        let directly =
            |requests: &Requests<S>| requests.send(verb, objects).map(|()| String::new());
        self.execute(words, directly, |program| feed_manifest(program, objects))
    }

    pub fn apply(&self, objects: &Value) -> Result<()> {
        // The server refuses unknown fields anyway, and kubectl's own check doubles the cost.
        self.execute(
            "apply --server-side --force-conflicts --validate=ignore",
            |requests| requests.send("apply", objects),
            |program| feed_manifest(program, objects).map(drop),
        )
    }

    pub fn get(&self, what: &str) -> Result<Value> {
        self.execute(
            &format!("get {what} -o json"),
            |requests| requests.get(what),
            |program| Ok(serde_json::from_str(&feed(program, b"")?)?),
        )
    }

    pub fn list(&self, what: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(what)?["items"].take())?)
    }

    pub fn exists(&self, what: &str) -> Result<bool> {
        self.execute(
            &format!("get {what} --ignore-not-found -o name"),
            |requests| requests.exists(what),
            |program| Ok(!feed(program, b"")?.is_empty()),
        )
    }

    pub fn patch(&self, what: &str, patch: &Value) -> Result<()> {
        self.execute(
            &format!("patch {what} --type=merge"),
            |requests| requests.patch(what, patch),
            |program| feed(program.arg("-p").arg(patch.to_string()), b"").map(drop),
        )
    }

    /// Deletes, and waits until it is gone.
    pub fn delete(&self, what: &str) -> Result<()> {
        self.run(&format!("delete {what} --timeout={}s", wait_timeout().as_secs())).map(drop)
    }

    pub fn await_gone(&self, what: &str) -> Result<()> {
        self.requests()?.await_gone(what)
    }

    /// Watches `KIND/NAME`, which need not exist yet, or all of `KIND`.
    pub fn watch(&self, what: &str) -> Result<Watch> {
        self.requests()?.watch(what).with_context(|| format!("cannot watch {what}"))
    }

    pub fn await_that(&self, what: &str, holds: impl FnMut(&Value) -> bool) -> Result<Value> {
        self.watch(what)?.until(holds)
    }

    /// Waits until a condition of the current generation has this status or this reason, and returns
    /// its message.
    pub fn await_condition(
        &self,
        what: &str,
        kind: &str,
        status_or_reason: &str,
    ) -> Result<String> {
        let object = self.await_that(what, |object| has_condition(object, kind, status_or_reason));
        Ok(text(
            &condition(
                &object.with_context(|| format!("waiting for {kind}={status_or_reason}"))?,
                kind,
            )["message"],
        ))
    }
}

fn feed_manifest(program: &mut Command, objects: &Value) -> Result<String> {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    let manifest = if objects.is_array() { &list } else { objects };
    feed(program.args(["-f", "-"]), manifest.to_string().as_bytes())
}

pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

pub fn has_condition(object: &Value, kind: &str, status_or_reason: &str) -> bool {
    let condition = condition(object, kind);
    let is_current = condition
        .get("observedGeneration")
        .is_none_or(|seen| *seen == object["metadata"]["generation"]);
    is_current
        && (condition["status"] == status_or_reason || condition["reason"] == status_or_reason)
}

/// The string in `value`, or an empty one.
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}
