//! A role as a process, which can crash and is then started again.

use std::sync::Arc;
use std::time::Duration;

use banlieue_runtime::{Election, Manager};
use futures::future::LocalBoxFuture;
use tokio::sync::SetOnce;
use tokio::task::{JoinHandle, spawn_local};

use crate::kubernetes;
use crate::world::Shared;

/// One run of a process, from its start to its crash.
pub(crate) struct Life {
    pub cluster: usize,
    pub name: String,
    ended: SetOnce<()>,
}

impl Life {
    pub fn crash(&self) {
        let _ = self.ended.set(());
    }

    /// Never returns once the process has crashed, so that its tasks do nothing while they wind down.
    pub async fn go_on(&self) {
        if self.ended.initialized() {
            std::future::pending::<()>().await;
        }
    }
}

/// Dropping it kills the process for good.
pub struct Process(JoinHandle<()>);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Running(Arc<Life>, JoinHandle<()>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.crash();
        self.1.abort();
    }
}

impl Process {
    /// A role that serves one `namespace` is a provider, and holds a Lease as real ones do.
    pub(crate) fn start(
        world: Shared,
        cluster: usize,
        name: String,
        namespace: Option<String>,
        work: impl Fn(Manager) -> LocalBoxFuture<'static, ()> + Clone + 'static,
    ) -> Self {
        let supervisor = async move {
            loop {
                let life = Arc::new(Life { cluster, name: name.clone(), ended: SetOnce::new() });
                world.lock().lives.insert((cluster, name.clone()), life.clone());
                let client = kubernetes::client(world.clone(), life.clone());
                let kind = if namespace.is_some() { "provider-sim" } else { "controller" };
                let manager = Manager::with_client(kind, client, namespace.clone(), name.clone());
                let lease = namespace.as_ref().map(|_| name.replace('/', "."));
                let work = work.clone();
                let task = spawn_local(async move {
                    let election =
                        lease.map(|lease| Election::join(&manager, "kube-system", &lease));
                    let _ = manager.lead(election.as_ref(), work).await;
                });
                let mut running = Running(life.clone(), task);
                tokio::select! {
                    biased;
                    _ = life.ended.wait() => {}
                    ended = &mut running.1 => if ended.is_err_and(|error| error.is_panic()) {
                        world.lock().fail(format!("no panic: {name} has panicked"));
                    }
                }
                drop(running);
                world.lock().log(format_args!("{cluster} {name} has ended"));
                tokio::time::sleep(Duration::from_millis(fastrand::u64(10..2000))).await;
            }
        };
        Self(spawn_local(supervisor))
    }
}
