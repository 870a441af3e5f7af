//! The way from a role to its API server, on which faults happen.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame};
use hyper::{Response, StatusCode};
use serde_json::Value;
use tokio::time::sleep;

use super::request::Refusal;
use super::server::Reply;
use super::{Request, Stream, text};
use crate::faults::{Loss, latency};
use crate::process::Life;
use crate::world::{Shared, World};

type Answer = Response<UnsyncBoxBody<Bytes, Infallible>>;

pub fn client(world: Shared, life: Arc<Life>) -> kube::Client {
    let service = tower::service_fn(move |request| call(world.clone(), life.clone(), request));
    kube::Client::new(service, "default")
}

async fn call(
    world: Shared,
    life: Arc<Life>,
    request: hyper::Request<kube::client::Body>,
) -> io::Result<Answer> {
    let (head, body) = request.into_parts();
    let body = body.collect_bytes().await.map_err(io::Error::other)?;
    let body = serde_json::from_slice(&body).unwrap_or_default();
    let content_type = head.headers.get("content-type").and_then(|it| it.to_str().ok());
    let target = head.uri.to_string();
    let request = Request::new(
        &life.name,
        head.method.as_str(),
        &target,
        content_type.unwrap_or_default(),
        body,
    );

    sleep(latency()).await;
    life.go_on().await;
    // Events are best effort, so losing one would prove nothing.
    let is_event = request.as_ref().is_ok_and(|request| request.key.kind == "Event");
    let fault = if is_event { None } else { world.lock().faults.draw(head.method != "GET") };
    let answer = fault.is_none_or(|fault| fault.loss == Loss::Reply).then(|| {
        let mut world = world.lock();
        match request {
            Ok(request) if request.parameter("watch") == "true" => {
                world.clusters[life.cluster].watch(&request).map(stream)
            }
            request => world.request(life.cluster, request).map(|reply| match reply {
                Reply::One(object) => whole(200, &object),
                list => whole(200, &list.value()),
            }),
        }
    });
    if let Some(fault) = fault {
        world.lock().log(format_args!(
            "{} {} {} {}: {fault:?}",
            life.cluster,
            life.name,
            head.method,
            head.uri.path()
        ));
        if fault.is_crash {
            life.crash();
        }
    }
    sleep(latency()).await;
    life.go_on().await;
    let answer = answer.filter(|_| fault.is_none()).ok_or(io::ErrorKind::ConnectionReset)?;
    Ok(answer.unwrap_or_else(|refusal| whole(refusal.code, &refusal.status())))
}

fn whole(code: u16, body: &Value) -> Answer {
    let mut answer =
        Response::new(Full::from(serde_json::to_vec(body).unwrap_or_default()).boxed_unsync());
    *answer.status_mut() = StatusCode::from_u16(code).unwrap_or_default();
    answer
}

fn stream(stream: Stream) -> Answer {
    let frames = futures::stream::unfold(stream, async |mut stream| {
        Some((Ok(Frame::data(stream.next().await?)), stream))
    });
    Response::new(StreamBody::new(frames).boxed_unsync())
}

impl World {
    pub(crate) fn request(
        &mut self,
        cluster: usize,
        request: Result<Request, Refusal>,
    ) -> Result<Reply, Refusal> {
        let request = request?;
        let Request { actor, method, path, key, body, .. } = &request;
        let server = &mut self.clusters[cluster];
        let version = server.version;
        let reply = server.handle(&request);
        let has_changed = server.version != version;
        if actor != "user" && key.kind != "Lease" {
            server.requests.push(format!("{method} {path}"));
            if has_changed && (key.kind != "Event" || server.last_change.is_none()) {
                server.last_change = server.requests.last().cloned();
            }
        }
        if let Some(auditor) = self.auditor.as_mut().filter(|_| has_changed && key.kind != "Lease")
        {
            auditor.note_deletions(cluster, server);
        }
        match (key.kind, method.as_str()) {
            ("Lease", _) | (_, "GET") => {}
            _ if actor == "user" && !has_changed => {}
            // An Event's name is made from the real time.
            ("Event", _) => self.log(format_args!(
                "{cluster} {actor} Event {}: {}",
                text(&body["regarding"]["name"]),
                body["note"]
            )),
            _ => {
                let code = reply.as_ref().map_or_else(|refusal| refusal.code, |_| 200);
                let detail = if self.is_verbose { summary(&request) } else { String::new() };
                self.log(format_args!(
                    "{cluster} {actor} {method} {} {} {code}{detail}",
                    key.kind, key.name
                ));
            }
        }
        reply
    }
}

/// The part of a write that a person who reads a history wants to see.
fn summary(request: &Request) -> String {
    let body = &request.body;
    if request.is_for_status {
        let conditions = super::items(&body["status"]["conditions"]).iter();
        let phrases =
            conditions.map(|it| format!(" {}={}", text(&it["type"]), text(&it["reason"])));
        return format!(
            " status{}",
            String::from_iter(phrases.filter(|it| !it.ends_with("=Reconciled")))
        );
    }
    let mut body = body.clone();
    for long in ["banlieue.io/pinned-class", "banlieue.io/placement", "banlieue.io/move"] {
        if let Some(Value::String(value)) =
            body.pointer_mut("/metadata/annotations").and_then(|it| it.get_mut(long))
        {
            *value = value
                .split("failureDomain")
                .nth(1)
                .unwrap_or_default()
                .chars()
                .take(12)
                .filter(|it| !"\":".contains(*it))
                .collect();
        }
    }
    format!(" {body}").replace("banlieue.io/", "")
}
