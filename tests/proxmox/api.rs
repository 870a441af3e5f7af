//! Proxmox's API as an administrator uses it, so that the same checks serve on any server.

use anyhow::{Result, ensure};
use banlieue_lab::http::{Headers, Request, Upstream};
use banlieue_lab::kubectl::text;
use banlieue_lab::process::poll;
use serde_json::Value;
use url::form_urlencoded::Serializer;

pub struct Api {
    pub upstream: Upstream,
    headers: Headers,
}

impl Api {
    /// `credentials` are as in a Provider's Secret.
    pub fn log_in(upstream: Upstream, credentials: &Value) -> Result<Self> {
        let mut api = Self { upstream, headers: Headers::default() };
        let user = text(&credentials["username"]);
        if let Some(token) = credentials["tokenValue"].as_str() {
            api.headers.set("Authorization", format!("PVEAPIToken={user}={token}"));
            return Ok(api);
        }
        let login = [("username", &*user), ("password", &text(&credentials["password"]))];
        let ticket = api.call("POST", "/access/ticket", &login)?;
        api.headers.set("Cookie", format!("PVEAuthCookie={}", text(&ticket["ticket"])));
        api.headers.set("CSRFPreventionToken", text(&ticket["CSRFPreventionToken"]));
        Ok(api)
    }

    /// Waits for the task, if there is one.
    pub fn call(&self, method: &str, path: &str, params: &[(&str, &str)]) -> Result<Value> {
        let form = Serializer::new(String::new()).extend_pairs(params).finish();
        let target = format!("/api2/json{path}");
        let headers = self.headers.clone();
        let mut request = Request { method: method.into(), target, headers, body: Vec::new() };
        if ["POST", "PUT"].contains(&method) {
            request.headers.set("Content-Type", "application/x-www-form-urlencoded");
            request.body = form.into();
        } else if !form.is_empty() {
            request.target += &format!("?{form}");
        }
        let response = self.upstream.send(request)?;
        ensure!(
            response.status == 200,
            "{method} {path}: {} {}",
            response.reason,
            String::from_utf8_lossy(&response.body)
        );
        let data = serde_json::from_slice::<Value>(&response.body)?["data"].take();
        if let ["UPID", node, ..] = text(&data).split(':').collect::<Vec<_>>()[..] {
            let exit = poll(|| {
                let mut task = self.get(&format!("/nodes/{node}/tasks/{}/status", text(&data)))?;
                ensure!(task["status"] == "stopped", "still running");
                Ok(task["exitstatus"].take())
            })?;
            ensure!(exit == "OK", "{method} {path}: {exit}");
        }
        Ok(data)
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.call("GET", path, &[])
    }

    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(path)?)?)
    }
}

/// A number that may have come as a string.
pub fn number(value: &Value) -> u64 {
    value.as_u64().or_else(|| value.as_str()?.parse().ok()).unwrap_or_default()
}
