//! The commands that edit one field, and the wait for what follows.

pub mod claim;
pub mod maintenance;
pub mod migrate;
pub mod power;

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use banlieue_api::condition::{Condition, ConditionType, Conditions};
use banlieue_runtime::objects::Object;
use futures::StreamExt;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::jiff::SignedDuration;
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::Value;

use crate::cluster::{Cluster, Flags};
use crate::output::{Page, Tone};

#[derive(clap::Args)]
pub struct Common {
    /// Show the progress, and end when it is done
    #[arg(long)]
    wait: bool,
    /// How long to wait, such as 90s or 1h. The work goes on afterwards, except that an unbound claim is deleted
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = duration)]
    timeout: Duration,
    #[arg(skip)]
    is_quiet: bool,
    #[command(flatten)]
    cluster: Flags,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let span = text.parse::<SignedDuration>().ok().and_then(|span| span.try_into().ok());
    span.ok_or("write a number and its unit, such as 90s, 10m or 1h")
}

enum Progress {
    UnderWay(String),
    Done(String),
    Failed(String),
}

fn say(object: &impl Object, text: &str) {
    Page::show(|page| page.line("", Tone::Plain, &format!("{}:", object.name_any()), text));
}

/// Fails if the object has changed since it was read, where `is_guarded`.
async fn edit<K: Object<Scope = NamespaceResourceScope>>(
    cluster: &Cluster,
    object: &K,
    patch: Value,
    is_guarded: bool,
) -> kube::Result<K> {
    let mut meta = object.meta().clone();
    meta.resource_version.take_if(|_| !is_guarded);
    cluster.role.patch(&cluster.api(), &meta, patch).await
}

/// `None` until it speaks of this generation of the spec, or a later one.
fn current<'a>(
    conditions: &'a Conditions,
    kind: ConditionType,
    edited: &impl Object,
) -> Option<&'a Condition> {
    conditions
        .get(kind)
        .filter(|condition| condition.observed_generation >= edited.meta().generation)
}

impl Common {
    async fn follow<K: Object<Scope = NamespaceResourceScope>>(
        &self,
        cluster: &Cluster,
        object: &K,
        mut judge: impl FnMut(&K) -> Progress,
    ) -> Result<()> {
        if !self.wait {
            return Ok(());
        }
        let (name, start, mut last) = (object.name_any(), Instant::now(), String::new());
        let watch = async {
            let mut versions =
                pin!(watcher::watch_object(cluster.api::<K>(), &name).default_backoff());
            while let Some(version) = versions.next().await {
                let progress = match version {
                    Ok(Some(version)) => judge(&version),
                    Ok(None) => break,
                    Err(error) => Progress::UnderWay(format!("cannot watch it just now: {error}")),
                };
                let (tone, text) = match &progress {
                    Progress::Failed(cause) => bail!("{name}: {cause}"),
                    Progress::UnderWay(text) => (Tone::Plain, text),
                    Progress::Done(text) => (Tone::Good, text),
                };
                if *text != last && !self.is_quiet {
                    let elapsed = format!("{:4} s  ", start.elapsed().as_secs());
                    Page::show(|page| {
                        page.hanging([&elapsed, "        "], tone, &format!("{name}:"), text)
                    });
                    last.clone_from(text);
                }
                if let Progress::Done(_) = progress {
                    return Ok(());
                }
            }
            bail!("{name} has been deleted")
        };
        tokio::time::timeout(self.timeout, watch).await.map_err(|_| {
            anyhow!(
                "{name} is not done after {:?}, and goes on; give a longer --timeout",
                self.timeout
            )
        })?
    }
}
