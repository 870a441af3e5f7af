//! A simulator keeps its state in memory. So its fixture is the requests with which the released
//! binary changed it, and those are sent again to a new one.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, ensure};
use banlieue_lab::http::{Headers, Request, Response, Upstream};
use banlieue_lab::kubectl::text;
use banlieue_lab::proxy::{Call, Proxy};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use serde_json::{Value, json};

use super::Renames;
use super::objects::{read_lines, write_lines};
use crate::conformance::Hypervisor;

const FILE: &str = "requests.jsonl";

#[derive(Clone, Default)]
pub struct Calls(Arc<Mutex<Vec<Value>>>);

/// What differs between the simulators.
pub trait Api: Hypervisor + 'static {
    /// The path of the Provider's endpoint.
    const PATH: &str;

    fn log_in(&self) -> Result<Session>;
    fn is_change(request: &Request) -> bool;
    /// The body without the guard against concurrent edits, which holds for one server only.
    fn unguarded(body: &str) -> String;
    /// A recorded body, with the ids that this server has chosen at its start.
    fn localized(_: &Session, body: String) -> Result<String> {
        Ok(body)
    }
    /// Waits until the change has ended. Returns the id of what it made, if the server chose one.
    fn finish(session: &Session, reply: &str) -> Result<Option<String>>;
}

pub struct Session {
    pub upstream: Upstream,
    pub headers: Headers,
}

impl Session {
    /// One that has not logged in, with the Provider's credentials.
    pub fn open(backend: &impl Hypervisor) -> Result<(Self, Value)> {
        let endpoint = text(&backend.provider_spec()["connection"]["endpoint"]);
        let upstream = Upstream::in_lab(endpoint.split('/').nth(2).context("no host")?.parse()?)?;
        let login = backend.secrets().first().context("no login")?["stringData"].clone();
        Ok((Self { upstream, headers: Headers::default() }, login))
    }

    pub fn send(&self, method: &str, target: &str, kind: &str, body: Vec<u8>) -> Result<Response> {
        let mut headers = self.headers.clone();
        if !kind.is_empty() {
            headers.set("Content-Type", kind);
        }
        let request = Request { method: method.into(), target: target.into(), headers, body };
        let response = self.upstream.send(request)?;
        ensure!(
            response.status == 200,
            "{method} {target}: {} {}",
            response.reason,
            body_of(&response)
        );
        Ok(response)
    }
}

pub fn body_of(response: &Response) -> String {
    String::from_utf8_lossy(&response.body).into()
}

/// Stands before the backend, and returns the patch that makes a Provider connect through it.
pub fn record<A: Api>(backend: &A, calls: &Calls) -> Result<Value> {
    let upstream = Session::open(backend)?.0.upstream;
    let calls = calls.clone();
    let forward = move |request: Request| {
        let response = upstream.send(request.clone())?;
        if A::is_change(&request) && response.status == 200 {
            let session = Session { upstream: upstream.clone(), headers: request.headers.clone() };
            let made = A::finish(&session, &body_of(&response))?;
            let call = describe::<A>(&request, made)?;
            calls.0.lock().map_err(|_| anyhow!("a recording failed"))?.push(call);
        }
        Ok(response)
    };
    let (_, address) = Proxy::https(|_| Call::Other, forward)?;
    Ok(json!({"connection": {"endpoint": format!("https://{address}{}", A::PATH)}}))
}

fn describe<A: Api>(request: &Request, made: Option<String>) -> Result<Value> {
    let kind = request.headers.get("content-type").unwrap_or_default();
    let mut call =
        json!({"method": request.method, "target": request.target, "type": kind, "made": made});
    if kind.starts_with("multipart/") {
        let mut packer = GzEncoder::new(Vec::new(), Compression::best());
        packer.write_all(&request.body)?;
        call["gzip"] = BASE64_STANDARD.encode(packer.finish()?).into();
    } else {
        call["body"] = A::unguarded(std::str::from_utf8(&request.body)?).into();
    }
    Ok(call)
}

pub fn save(calls: &Calls, folder: &Path) -> Result<()> {
    write_lines(&folder.join(FILE), &calls.0.lock().map_err(|_| anyhow!("a recording failed"))?)
}

pub fn replay<A: Api>(backend: &A, folder: &Path) -> Result<Renames> {
    let session = backend.log_in()?;
    let mut renames = Renames::default();
    for call in read_lines(&folder.join(FILE))? {
        let mut body = A::localized(&session, renames.apply(&text(&call["body"])))?.into_bytes();
        if let Some(packed) = call["gzip"].as_str() {
            GzDecoder::new(&*BASE64_STANDARD.decode(packed)?).read_to_end(&mut body)?;
        }
        let [method, target, kind] = ["method", "target", "type"].map(|key| text(&call[key]));
        let reply = body_of(&session.send(&method, &target, &kind, body)?);
        let made = A::finish(&session, &reply).with_context(|| call.to_string())?;
        renames.0.extend(call["made"].as_str().map(String::from).zip(made));
    }
    Ok(renames)
}
