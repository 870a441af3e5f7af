//! kubectl, as a user runs it.

mod kinds;
mod shortcut;
mod watch;

use std::io::BufReader;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc;

use anyhow::{Context, Result};
use serde_json::{Deserializer, Value, json};

use self::shortcut::Shortcut;
pub use self::watch::Watch;
use self::watch::{Source, was_cut};
use crate::patience;
use crate::process::{SHORT_GO_RUN, feed, run};

#[derive(Clone)]
pub struct Kubectl {
    pub kubeconfig: PathBuf,
    namespace: Option<String>,
}

impl Kubectl {
    pub fn new(kubeconfig: PathBuf) -> Self {
        Self { kubeconfig, namespace: None }
    }

    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self.clone() }
    }

    /// `words` are split at white space.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new("kubectl");
        command.env("KUBECONFIG", &self.kubeconfig);
        command.envs(SHORT_GO_RUN);
        command.args(self.namespace.iter().map(|namespace| format!("--namespace={namespace}")));
        command.args(words.split_whitespace());
        command
    }

    pub fn run(&self, words: &str) -> Result<String> {
        run(&mut self.command(words))
    }

    /// Runs a command that takes `-f`, on one object or an array of them.
    pub fn send(&self, words: &str, objects: &Value) -> Result<String> {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        feed(
            self.command(words).args(["-f", "-"]),
            if objects.is_array() { &list } else { objects }.to_string().as_bytes(),
        )
    }

    pub fn apply(&self, objects: &Value) -> Result<()> {
        // The server refuses unknown fields anyway, and kubectl's own check doubles the cost.
        let words = "apply --server-side --force-conflicts --validate=ignore";
        Shortcut::new(self)?.apply(objects).or_else(|_| self.send(words, objects).map(drop))
    }

    pub fn get(&self, what: &str) -> Result<Value> {
        Shortcut::new(self)?
            .get(what)
            .or_else(|_| Ok(serde_json::from_str(&self.run(&format!("get {what} -o json"))?)?))
    }

    pub fn list(&self, what: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(what)?["items"].take())?)
    }

    pub fn exists(&self, what: &str) -> Result<bool> {
        Shortcut::new(self)?.exists(what).or_else(|_| {
            Ok(!self.run(&format!("get {what} --ignore-not-found -o name"))?.is_empty())
        })
    }

    pub fn patch(&self, what: &str, patch: &Value) -> Result<()> {
        let mut command = self.command(&format!("patch {what} --type=merge -p"));
        Shortcut::new(self)?
            .patch(what, patch)
            .or_else(|_| run(command.arg(patch.to_string())).map(drop))
    }

    /// Deletes, and waits until it is gone.
    pub fn delete(&self, what: &str) -> Result<()> {
        match Shortcut::new(self)?.delete(what) {
            Ok(departure) => self.see_off(what, Some(departure)),
            Err(_) => {
                self.run(&format!("delete {what} --timeout={}s", patience().as_secs())).map(drop)
            }
        }
    }

    pub fn await_gone(&self, what: &str) -> Result<()> {
        self.see_off(what, Shortcut::new(self)?.departure(what).ok())
    }

    fn see_off(&self, what: &str, departure: Option<Watch>) -> Result<()> {
        let outcome = departure.map(|departure| departure.until(Value::is_null));
        if let Some(outcome) = outcome.filter(|outcome| !outcome.as_ref().is_err_and(was_cut)) {
            return outcome.map(drop);
        }
        self.run(&format!("wait {what} --for=delete --timeout={}s", patience().as_secs())).map(drop)
    }

    /// Watches `KIND/NAME`, which need not exist yet, or all of `KIND`.
    pub fn watch(&self, what: &str) -> Result<Watch> {
        if let Ok(watch) = Shortcut::new(self)?.watch(what) {
            return Ok(watch);
        }
        let selection = what.replacen('/', " --field-selector=metadata.name=", 1);
        let mut child = self
            .command(&format!("get {selection} --watch --chunk-size=0 -o json"))
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().context("no output")?);
        let (sender, versions) = mpsc::channel();
        std::thread::spawn(move || {
            Deserializer::from_reader(output)
                .into_iter()
                .map_while(Result::ok)
                .try_for_each(|version| sender.send(version))
        });
        Ok(Watch { what: what.into(), source: Source::Kubectl(child), versions })
    }

    pub fn await_that(&self, what: &str, holds: impl FnMut(&Value) -> bool) -> Result<Value> {
        self.watch(what)?.until(holds)
    }

    /// Waits until a condition of the current generation has this status or this reason, and gives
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
