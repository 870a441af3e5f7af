//! vCenter's REST API, which has a login of its own.

use std::time::Duration;

use banlieue_provider::{BackendError, ErrorKind, RetryPause, failure, tls};
use reqwest::{Method, RequestBuilder};
use serde_json::Value;

use crate::Result;
use crate::soap::Client;

const TIMEOUT: Duration = Duration::from_secs(60);
const REPLY_LIMIT: usize = 16 << 20;
/// As for SOAP, whose login has just worked if this one is tried.
const DENIED_SPACING: Duration = Duration::from_secs(900);
const SESSION: &str = "vmware-api-session-id";
/// How long an answer serves that no watch renews. Asking again also keeps the login alive.
pub const FRESH: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Login {
    session: Option<String>,
    pause: RetryPause,
}

async fn send(request: RequestBuilder) -> Result<Value> {
    let response = request.send().await.map_err(|error| tls::no_answer(&error, false))?;
    let status = response.status();
    let body = tls::read_body(response, REPLY_LIMIT, false).await?;
    let mut reply = serde_json::from_slice::<Value>(&body).unwrap_or_default();
    let kind = match status.as_u16() {
        200 if reply.is_object() || body.is_empty() => return Ok(reply["value"].take()),
        400 => ErrorKind::Invalid,
        401 | 403 => ErrorKind::Denied,
        404 => ErrorKind::Gone,
        _ => ErrorKind::Unreachable,
    };
    let detail = reply.pointer("/value/messages/0/default_message").and_then(Value::as_str);
    let detail = detail.map(|detail| format!(": {detail}")).unwrap_or_default();
    Err(BackendError::new(kind, format!("the REST API answers {status}{detail}")))
}

impl Client {
    /// The older services are under `com/vmware`, and the paths of the others begin with a slash.
    pub fn route(&self, method: Method, path: &str) -> RequestBuilder {
        let root = if path.starts_with('/') { "rest" } else { "rest/com/vmware/" };
        let url = format!("{}/{root}{path}", self.url.origin().ascii_serialization());
        let request = self.http.request(method.clone(), url).timeout(TIMEOUT);
        if method == Method::POST {
            request.header("Content-Type", "application/json").body("{}")
        } else {
            request
        }
    }

    pub async fn rest(&self, method: Method, path: &str) -> Result<Value> {
        self.logged_in(|| self.route(method.clone(), path)).await
    }

    pub async fn rest_get(&self, path: &str) -> Result<Value> {
        self.rest(Method::GET, path).await
    }

    /// A POST with no arguments, such as `?~action=list-attached-objects`.
    pub async fn rest_action(&self, path: &str, action: &str) -> Result<Value> {
        self.rest(Method::POST, &format!("{path}?~action={action}")).await
    }

    pub async fn rest_post(&self, path: &str, body: Value) -> Result<Value> {
        self.logged_in(|| self.route(Method::POST, path).body(body.to_string())).await
    }

    pub async fn logged_in(&self, request: impl Fn() -> RequestBuilder) -> Result<Value> {
        let session = self.rest_session(None).await?;
        match send(request().header(SESSION, &session)).await {
            Err(error) if error.kind == ErrorKind::Denied && error.message.contains("401") => {
                let session = self.rest_session(Some(&session)).await?;
                send(request().header(SESSION, session)).await
            }
            answer => answer,
        }
    }

    async fn rest_session(&self, expired: Option<&str>) -> Result<String> {
        let mut login = self.rest_login.lock().await;
        login.session.take_if(|session| Some(session.as_str()) == expired);
        if let Some(session) = &login.session {
            return Ok(session.clone());
        }
        self.session().await?;
        login.pause.check()?;
        let opened = send(
            self.route(Method::POST, "cis/session").basic_auth(&self.user, Some(&self.password)),
        )
        .await;
        if opened.as_ref().is_err_and(|error| error.kind == ErrorKind::Denied) {
            let refusal = failure!(Denied, "the REST API refuses the credentials, so check them");
            login.pause.start(refusal, DENIED_SPACING);
        }
        Ok(login.session.insert(opened?.as_str().unwrap_or_default().into()).clone())
    }

    pub async fn log_out_of_rest(&self) {
        if let Some(session) = self.rest_login.lock().await.session.take() {
            let _ = self.route(Method::DELETE, "cis/session").header(SESSION, session).send().await;
        }
    }
}

/// The ids in a reply that lists them.
pub fn ids(list: &Value) -> impl Iterator<Item = &str> {
    items(list).filter_map(Value::as_str)
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
