//! Writes to the API server with nothing in between, from 16 connections.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow};
use banlieue_lab::api_server::{ApiServer, object_in};
use serde_json::Value;

const CONNECTIONS: usize = 16;

/// Takes a method, a path and a body, and returns the object that comes back.
pub type Send<'a> = dyn FnMut(&str, &str, &Value) -> Result<Value> + 'a;

pub struct BareClient(ApiServer);

impl BareClient {
    pub fn new(kubeconfig: &Path) -> Result<Self> {
        ApiServer::of(kubeconfig).map(Self)
    }

    pub fn connect(&self) -> Result<Box<Send<'_>>> {
        let mut exchange = self.0.upstream.keep_alive()?;
        Ok(Box::new(move |method, path, body| {
            object_in(&exchange(self.0.request(method, path, body))?)
                .with_context(|| format!("{method} {path}"))
        }))
    }

    /// Does `work` once for each number below `count`.
    pub fn for_each(
        &self,
        count: usize,
        work: impl Fn(usize, &mut Send<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        let next = AtomicUsize::new(0);
        let worker = || {
            let mut send = self.connect()?;
            let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            numbers
                .take_while(|number| *number < count)
                .try_for_each(|number| work(number, &mut *send))
        };
        std::thread::scope(|scope| {
            let workers: Vec<_> = (0..CONNECTIONS).map(|_| scope.spawn(worker)).collect();
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().map_err(|_| anyhow!("a worker panicked"))?)
        })
    }
}
