//! An API token, or a password and the ticket that it buys. Nothing here has `Debug`.

use std::time::{Duration, Instant};

use banlieue_api::condition::Problem;
use banlieue_provider::{Access, bail};
use reqwest::header::{AUTHORIZATION, COOKIE, HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;
use tokio::sync::Mutex;

use super::calls::{Params, params};
use crate::Result;

const USER: &str = "username";
const TOKEN: &str = "tokenValue";
const PASSWORD: &str = "password";
/// Half of a ticket's life.
const RENEWAL: Duration = Duration::from_secs(3600);

pub struct Login {
    /// As it appears in the ids of our tasks.
    pub user: String,
    secret: Secret,
}

enum Secret {
    Token(HeaderMap),
    Password(String, Mutex<Option<(HeaderMap, Instant)>>),
}

#[derive(Deserialize)]
pub struct Ticket {
    ticket: String,
    #[serde(default, rename = "CSRFPreventionToken")]
    csrf_token: String,
}

impl Login {
    pub fn new(access: &Access) -> Result<Self, Problem> {
        let user = access.text_credential(USER)?.trim().to_owned();
        let has_token = access.optional_credential(TOKEN).is_some();
        if !user.contains('@') || user.contains('=') || (has_token && !user.contains('!')) {
            let fault = "must be USER@REALM!TOKEN with a tokenValue, or USER@REALM with a password";
            return Err(access.invalid(USER, fault));
        }
        let secret = if user.contains('!') {
            let value = format!("PVEAPIToken={user}={}", access.text_credential(TOKEN)?.trim());
            Secret::Token(headers([(AUTHORIZATION, value)]))
        } else {
            Secret::Password(access.text_credential(PASSWORD)?, Mutex::default())
        };
        Ok(Self { user, secret })
    }

    /// The headers for a request. `buy` gets a ticket, if one is needed.
    pub async fn headers<Buying: Future<Output = Result<Ticket>>>(
        &self,
        buy: impl FnOnce(Params) -> Buying,
    ) -> Result<HeaderMap> {
        let (password, held) = match &self.secret {
            Secret::Token(headers) => return Ok(headers.clone()),
            Secret::Password(password, held) => (password, held),
        };
        let mut held = held.lock().await;
        if let Some((headers, _)) = held.as_ref().filter(|(_, since)| since.elapsed() < RENEWAL) {
            return Ok(headers.clone());
        }
        let bought = buy(params([(USER, &self.user), (PASSWORD, password)])).await?;
        if bought.ticket.contains("!tfa!") {
            bail!(Denied, "the user needs a second factor; use an API token");
        }
        let csrf = HeaderName::from_static("csrfpreventiontoken");
        let headers = headers([
            (COOKIE, format!("PVEAuthCookie={}", bought.ticket)),
            (csrf, bought.csrf_token),
        ]);
        *held = Some((headers.clone(), Instant::now()));
        Ok(headers)
    }

    /// Drops a ticket that was refused. Returns whether another try could go better.
    pub async fn forget(&self, refused: &HeaderMap) -> bool {
        let Secret::Password(_, held) = &self.secret else { return false };
        held.lock().await.take_if(|(headers, _)| headers == refused);
        true
    }
}

fn headers<const N: usize>(pairs: [(HeaderName, String); N]) -> HeaderMap {
    let valid = pairs.into_iter().filter_map(|(name, value)| {
        let mut value = HeaderValue::from_str(&value).ok()?;
        value.set_sensitive(true);
        Some((name, value))
    });
    valid.collect()
}
