//! A host's BMC, as far as fencing needs it: the power state, and a power-off.

use std::time::Duration;

use banlieue_api::condition::Problem;
use reqwest::{Client, RequestBuilder, StatusCode, Url};
use serde_json::{Value, json};

use crate::{Access, Result, bail, failure, tls};

const SYSTEMS: &str = "/redfish/v1/Systems";
const TIMEOUT: Duration = Duration::from_secs(20);
const REPLY_LIMIT: usize = 1 << 20;
const POLL: Duration = Duration::from_millis(500);
const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Bmc {
    http: Client,
    endpoint: Url,
    username: String,
    password: String,
}

impl Bmc {
    pub fn new(access: &Access) -> Result<Self, Problem> {
        let endpoint = Url::parse(&access.connection.endpoint);
        Ok(Self {
            endpoint: endpoint
                .map_err(|error| failure!(Invalid, "the endpoint is no URL: {error}"))?,
            http: tls::https_client(access, TIMEOUT)?,
            username: access.text_credential("username")?,
            password: access.text_credential("password")?,
        })
    }

    pub async fn is_off(&self) -> Result<bool> {
        Ok(self.system().await?["PowerState"] == "Off")
    }

    /// Returns only once the BMC says that the host is off. Accepting the request proves nothing.
    pub async fn power_off(&self) -> Result<()> {
        let system = self.system().await?;
        if system["PowerState"] == "Off" {
            return Ok(());
        }
        let reset = self.url_of(&system["Actions"]["#ComputerSystem.Reset"]["target"])?;
        let request = self.http.post(reset).header("content-type", "application/json");
        self.send(request.body(json!({"ResetType": "ForceOff"}).to_string())).await?;
        let confirmed = async {
            while !self.is_off().await? {
                tokio::time::sleep(POLL).await;
            }
            Ok(())
        };
        let late =
            |_| failure!(Busy, "the BMC has accepted the power-off, and the host is still on");
        tokio::time::timeout(POWER_OFF_TIMEOUT, confirmed).await.map_err(late)?
    }

    async fn system(&self) -> Result<Value> {
        let mut url = self.endpoint.clone();
        if ["", "/redfish/v1"].contains(&url.path().trim_end_matches('/')) {
            url.set_path(SYSTEMS);
        }
        let mut found = self.send(self.http.get(url)).await?;
        if let Some(members) = found["Members"].as_array() {
            let [only] = &members[..] else {
                let count = members.len();
                bail!(Invalid, "the BMC has {count} systems; end the endpoint in {SYSTEMS}/ID");
            };
            found = self.send(self.http.get(self.url_of(&only["@odata.id"])?)).await?;
        }
        if !found["PowerState"].is_string() {
            bail!(Invalid, "the BMC gives no PowerState; end the endpoint in {SYSTEMS}/ID");
        }
        Ok(found)
    }

    /// A link to another server would be sent the credentials.
    fn url_of(&self, link: &Value) -> Result<Url> {
        let url = link.as_str().and_then(|link| self.endpoint.join(link).ok());
        url.filter(|url| url.origin() == self.endpoint.origin()).ok_or_else(|| {
            failure!(Invalid, "the BMC gives no link of its own to the system or its reset")
        })
    }

    async fn send(&self, request: RequestBuilder) -> Result<Value> {
        let request = request.basic_auth(&self.username, Some(&self.password)).timeout(TIMEOUT);
        let response = request.send().await.map_err(|error| {
            let mut error = tls::no_answer(&error, false);
            error.message = error.message.replace("spec.connection.", "redfish.");
            error
        })?;
        match response.status() {
            status if status.is_success() => {}
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                bail!(
                    Denied,
                    "the BMC refuses the login; check the Secret, and that its user may control the power"
                )
            }
            status => bail!(Invalid, "the BMC answers {status} for {}", response.url().path()),
        }
        let body = tls::read_body(response, REPLY_LIMIT, false).await?;
        Ok(serde_json::from_slice(&body).unwrap_or_default())
    }
}
