//! The property collector: reading objects, and watching them.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use banlieue_provider::{ErrorKind, failure};

use super::client::{Client, Session, TIMEOUT, request};
use super::fault::{self, Failure};
use super::xml::{Ref, Xml, el, unescape_name};
use crate::Result;

/// Each wait also keeps the login alive, and is short enough for most firewalls.
const WAIT: Duration = Duration::from_secs(120);
const PAGE: u32 = 100;
const CANCEL_RETRY: Duration = Duration::from_millis(200);

/// Some properties of a managed object. One that is unset is absent.
#[derive(Clone, Default)]
pub struct Object {
    pub this: Ref,
    pub properties: BTreeMap<String, Xml>,
}

impl Object {
    pub fn get(&self, path: &str) -> Option<&Xml> {
        self.properties.get(path)
    }

    pub fn text(&self, path: &str) -> &str {
        self.get(path).map_or("", |value| &value.text)
    }

    pub fn is(&self, path: &str) -> bool {
        self.text(path) == "true"
    }

    pub fn number<T: FromStr + Default>(&self, path: &str) -> T {
        self.text(path).parse().unwrap_or_default()
    }

    pub fn reference(&self, path: &str) -> Option<Ref> {
        self.get(path).map(Xml::reference)
    }

    /// The members of an array.
    pub fn list(&self, path: &str) -> &[Xml] {
        self.get(path).map_or(&[], |array| &array.children)
    }

    pub fn name(&self) -> String {
        unescape_name(self.text("name"))
    }
}

fn property_specs<'a>(wanted: &'a [(&str, &[&str])]) -> impl Iterator<Item = Xml> + 'a {
    wanted.iter().map(|(kind, paths)| el("propSet").with("type", kind).with_each("pathSet", *paths))
}

/// An expired login or a missing permission can come as a good reply that lacks the properties.
fn check_complete(content: &Xml) -> Result<(), Failure> {
    let faults = content.all("missingSet").filter_map(|missing| missing.at("fault"));
    faults.map(fault::from_localized).next().map_or(Ok(()), Err)
}

impl Client {
    /// Fails with `Gone` if any of them is. They must be of one kind.
    pub async fn read_all(&self, objects: &[Ref], paths: &[&str]) -> Result<Vec<Object>> {
        let Some(first) = objects.first() else { return Ok(Vec::new()) };
        let wanted = [(first.kind.as_str(), paths)];
        let spec = &el("specSet")
            .and(property_specs(&wanted))
            .and(objects.iter().map(|object| el("objectSet").to("obj", object)));
        self.in_session(|session| async move {
            let collector = session.manager("propertyCollector");
            let mut found = Vec::new();
            let mut next = request("RetrievePropertiesEx", &collector)
                .child(spec.clone())
                .child(el("options"));
            loop {
                let page = self.send(&session, next).await?;
                for content in page.all("objects") {
                    check_complete(content)?;
                    let properties = content
                        .all("propSet")
                        .filter_map(|it| Some((it.text_at("name").into(), it.at("val")?.clone())));
                    let this = content.at("obj").map(Xml::reference).unwrap_or_default();
                    found.push(Object { this, properties: properties.collect() });
                }
                match page.text_at("token") {
                    "" => return Ok(found),
                    token => {
                        next =
                            request("ContinueRetrievePropertiesEx", &collector).with("token", token)
                    }
                }
            }
        })
        .await
    }

    pub async fn read(&self, object: &Ref, paths: &[&str]) -> Result<Object> {
        match self.read_all(std::slice::from_ref(object), paths).await?.pop() {
            Some(found) => Ok(found),
            None => Err(failure!(Unreachable, "vCenter says nothing about {}", object.id)),
        }
    }
}

pub struct Change {
    pub object: Ref,
    pub is_gone: bool,
    /// A property that has become unset has no value.
    pub properties: Vec<(String, Option<Xml>)>,
}

/// A collector and a view of the whole inventory. They last as long as their session.
pub struct Watch {
    pub session: Arc<Session>,
    collector: Option<Ref>,
    view: Option<Ref>,
    version: String,
}

impl Watch {
    pub fn new(session: Arc<Session>) -> Self {
        Self { session, collector: None, view: None, version: String::new() }
    }

    pub async fn start(
        &mut self,
        client: &Client,
        wanted: &[(&str, &[&str])],
    ) -> Result<(), Failure> {
        let session = &self.session;
        let new = request("CreatePropertyCollector", &session.manager("propertyCollector"));
        let collector = self.collector.insert(client.send(session, new).await?.reference());
        let new = request("CreateContainerView", &session.manager("viewManager"))
            .to("container", &session.manager("rootFolder"));
        let view =
            self.view.insert(client.send(session, new.with("recursive", true)).await?.reference());

        let follow = |kind, path| {
            el("selectSet")
                .typed("TraversalSpec")
                .with("type", kind)
                .with("path", path)
                .with("skip", false)
        };
        let everything = follow("ContainerView", "view").child(follow("StoragePod", "childEntity"));
        let spec = el("spec")
            .and(property_specs(wanted))
            .child(el("objectSet").to("obj", view).with("skip", true).child(everything));
        client
            .send(
                session,
                request("CreateFilter", collector).child(spec).with("partialUpdates", false),
            )
            .await
            .map(drop)
    }

    /// What has changed by now, and whether there is more of that. The first changes are everything that there is.
    pub async fn changes_so_far(
        &mut self,
        client: &Client,
    ) -> Result<(Vec<Change>, bool), Failure> {
        let updates = self.wait(client, Duration::ZERO).await?;
        self.take(&updates)
    }

    /// Waits for changes, or until `interruption` has come. The wait is cancelled and not dropped,
    /// because its reply may already be on its way with changes that vCenter will not repeat.
    pub async fn next_changes(
        &mut self,
        client: &Client,
        interruption: impl Future<Output = ()>,
    ) -> Result<Vec<Change>, Failure> {
        let cancel = async {
            interruption.await;
            // A cancellation that overtakes the wait has no effect.
            loop {
                let cancel =
                    request("CancelWaitForUpdates", &self.collector.clone().unwrap_or_default());
                if let Err(failure) = client.send(&self.session, cancel).await {
                    break failure;
                }
                tokio::time::sleep(CANCEL_RETRY).await;
            }
        };
        let reply = tokio::select! {
            reply = self.wait(client, WAIT) => reply,
            failure = cancel => Err(failure),
        };
        match reply {
            Err(Failure::Error(error)) if fault::is_cancellation(&error) => Ok(Vec::new()),
            updates => Ok(self.take(&updates?)?.0),
        }
    }

    async fn wait(&self, client: &Client, longest: Duration) -> Result<Xml, Failure> {
        let options =
            el("options").with("maxWaitSeconds", longest.as_secs()).with("maxObjectUpdates", PAGE);
        let wait = request("WaitForUpdatesEx", &self.collector.clone().unwrap_or_default())
            .with("version", &self.version)
            .child(options);
        Ok(client.exchange(Some(&self.session), wait, longest + TIMEOUT).await?.0)
    }

    fn take(&mut self, updates: &Xml) -> Result<(Vec<Change>, bool), Failure> {
        if let Some(version) = updates.at("version") {
            self.version.clone_from(&version.text);
        }
        let mut changes = Vec::new();
        for update in updates.all("filterSet").flat_map(|filter| filter.all("objectSet")) {
            // One object that cannot be read must not stop the watch. Its machine's own read says why.
            if let Err(Failure::Expired) = check_complete(update) {
                return Err(Failure::Expired);
            }
            let properties = update
                .all("changeSet")
                .map(|change| (change.text_at("name").into(), change.at("val").cloned()));
            changes.push(Change {
                object: update.at("obj").map(Xml::reference).unwrap_or_default(),
                is_gone: update.text_at("kind") == "leave",
                properties: properties.collect(),
            });
        }
        Ok((changes, updates.text_at("truncated") == "true"))
    }

    /// Fails only if it is worth trying again.
    pub async fn stop(&mut self, client: &Client) -> Result<()> {
        for (method, held) in
            [("DestroyPropertyCollector", &mut self.collector), ("DestroyView", &mut self.view)]
        {
            if let Some(object) = held
                && let Err(Failure::Error(error)) =
                    client.send(&self.session, request(method, object)).await
                && error.kind == ErrorKind::Unreachable
            {
                return Err(error);
            }
            *held = None;
        }
        Ok(())
    }
}
