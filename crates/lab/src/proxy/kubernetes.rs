//! The proxy in front of the API server. It speaks plain HTTP, and can hold watches back.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::thread;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Call, Proxy};
use crate::http::{Request, Response, Upstream};
use crate::kubectl::text;

impl Proxy {
    /// Rewrites `kubeconfig` so that it leads through the proxy.
    pub fn kubernetes(kubeconfig: &Path) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let proxy = Self::default();
        let mut config: Value = serde_json::from_slice(&fs::read(kubeconfig)?)?;
        let through_proxy = json!({"server": format!("http://{}", listener.local_addr()?)});
        let cluster = std::mem::replace(&mut config["clusters"][0]["cluster"], through_proxy);
        fs::write(kubeconfig, config.to_string())?;
        let ca = fs::read_to_string(text(&cluster["certificate-authority"]))?;
        let server = Upstream::new(text(&cluster["server"]).replace("https://", ""), None, &ca)?;
        let shared = proxy.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let proxy = shared.clone();
                let server = server.clone();
                thread::spawn(move || proxy.serve_connection(client, &server));
            }
        });
        Ok(proxy)
    }

    /// While they are stalled, the caches behind them grow stale.
    pub fn stall_watches(&self, are_stalled: bool) {
        self.0.0.lock().stalled = are_stalled.then(String::new);
        self.0.1.notify_all();
    }

    /// Lets one cache fall behind the others.
    pub fn stall_watch_of(&self, plural: &str) {
        self.0.0.lock().stalled = Some(format!("/{plural}?"));
    }

    /// The open watches deliver nothing more and stay open, and so does the next write of a Lease.
    pub fn go_silent(&self) {
        let mut state = self.0.0.lock();
        (state.silences, state.swallows_renewal) = (state.silences + 1, true);
    }

    fn serve_connection(&self, client: TcpStream, server: &Upstream) -> Result<()> {
        client.set_nodelay(true)?;
        let mut client = BufReader::new(client);
        let mut server = server.connect()?;
        loop {
            let request = Request::read(&mut client)?;
            let is_of = |resource| request.target.contains(resource);
            if is_of("watch=true") {
                let mut request = request;
                request.headers.set("Connection", "close");
                server.get_mut().write_all(&request.to_bytes())?;
                return self.stream(&request.target, &mut server, client.get_mut());
            }
            if is_of("/leases") && std::mem::take(&mut self.0.0.lock().swallows_renewal) {
                continue;
            }
            // Leases are written at rest too, and Events decide nothing.
            let is_change = request.method != "GET" && !is_of("/leases") && !is_of("/events");
            let forward = || {
                server.get_mut().write_all(&request.to_bytes())?;
                Response::read(&mut server)
            };
            match self.pass(if is_change { Call::Change } else { Call::Other }, forward) {
                Some(response) => client.get_mut().write_all(&response.to_bytes())?,
                None => return Ok(()),
            }
        }
    }

    fn stream(&self, url: &str, from: &mut impl BufRead, to: &mut TcpStream) -> Result<()> {
        let silences = self.0.0.lock().silences;
        loop {
            let bytes = from.fill_buf()?;
            if self.0.0.lock().silences != silences {
                // This ends when the client gives up.
                return Ok(to.read_exact(&mut [0])?);
            }
            ensure!(!bytes.is_empty(), "the watch has ended");
            self.await_that(|state| state.stalled.as_ref().is_none_or(|it| !url.contains(it)))?;
            to.write_all(bytes)?;
            let length = bytes.len();
            from.consume(length);
        }
    }
}
