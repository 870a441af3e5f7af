//! The keys of a Provider's Secret, from the environment, files or a prompt.

use std::collections::BTreeMap;
use std::io::IsTerminal;

use anyhow::{Context, Result, ensure};

const VARIABLES: [(&str, &str); 3] = [
    ("username", "BANLIEUE_USERNAME"),
    ("password", "BANLIEUE_PASSWORD"),
    ("tokenValue", "BANLIEUE_TOKEN"),
];

pub struct Credentials {
    pub keys: BTreeMap<String, Vec<u8>>,
    /// By key, the flag that gives `kubectl create secret generic` the same value.
    flags: BTreeMap<String, String>,
}

impl Credentials {
    /// Each of `files` is `KEY=FILE`.
    pub fn gather(files: &[String]) -> Result<Self> {
        let mut all = Self { keys: BTreeMap::new(), flags: BTreeMap::new() };
        for (key, variable) in VARIABLES {
            if let Some(value) = std::env::var(variable).ok().filter(|value| !value.is_empty()) {
                all.add(key, value.into(), format!("--from-literal={key}=\"${variable}\""));
            }
        }
        for given in files {
            let (key, path) = given
                .split_once('=')
                .context("--from-file takes KEY=FILE, such as password=password.txt")?;
            // The error leaves the path out, since a user may have passed the secret itself by mistake.
            let content =
                std::fs::read(path).with_context(|| format!("cannot read the file for {key}"))?;
            all.add(key, content, format!("--from-file={given}"));
        }
        Ok(all)
    }

    fn add(&mut self, key: &str, value: Vec<u8>, flag: String) {
        self.keys.insert(key.into(), value);
        self.flags.insert(key.into(), flag);
    }

    pub fn user(&self) -> String {
        self.keys
            .get("username")
            .map(|name| String::from_utf8_lossy(name).trim().into())
            .unwrap_or_default()
    }

    /// Asks for what a login over HTTPS still lacks.
    pub fn complete(&mut self) -> Result<()> {
        let can_ask = std::io::stdin().is_terminal();
        if self.user().is_empty() {
            ensure!(
                can_ask,
                "there is no user to log in as; set BANLIEUE_USERNAME, or add --from-file username=FILE"
            );
            eprint!("User, or id of the API token: ");
            let name = std::io::stdin().lines().next().context("no user was given")??;
            self.add("username", name.into(), "--from-literal=username=...".into());
        }
        let (key, variable) = VARIABLES[if self.user().contains('!') { 2 } else { 1 }];
        if !self.keys.contains_key(key) {
            ensure!(
                can_ask,
                "there is no {key} to log in with; set {variable}, or add --from-file {key}=FILE"
            );
            let secret = rpassword::prompt_password(if key == "password" {
                "Password: "
            } else {
                "Token: "
            })?;
            self.add(key, secret.into(), format!("--from-literal={key}=..."));
        }
        Ok(())
    }

    /// The command contains no secret.
    pub fn command_to_store(&self, secret: &str) -> String {
        format!(
            "kubectl create secret generic {secret} {}",
            Vec::from_iter(self.flags.values().cloned()).join(" ")
        )
    }
}
