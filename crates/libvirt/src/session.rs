//! The one connection to the host, opened again whenever it is needed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use banlieue_provider::{BackendError, ErrorKind, News, Notify};
use tokio::sync::{Mutex, OnceCell};

use crate::inventory::Inventory;
use crate::rpc::{Connection, Event};
use crate::transport::Transport;
use crate::xml::{self, Query};

/// However many machines are waiting, the host sees no more attempts than this allows.
const RETRY_SPACING: Duration = Duration::from_secs(1);
/// Hosts ban clients that keep failing to log in. New credentials do not wait for this.
const DENIED_SPACING: Duration = Duration::from_secs(20);

pub struct Session {
    pub rpc: Connection,
    /// It goes with the connection, since only that connection's events keep it true.
    pub inventory: Arc<Inventory>,
    host_identity: OnceCell<String>,
}

impl Session {
    /// The host's name and UUID, joined by a slash.
    pub async fn host_identity(&self) -> Result<&str, BackendError> {
        let read = || async {
            let capabilities = self.rpc.capabilities().await?;
            let uuid = xml::parse(&capabilities)?.root_element().get("host/uuid").map(String::from);
            let uuid = uuid.ok_or_else(|| {
                let message = "libvirt gives the host no UUID; set host_uuid in libvirtd.conf";
                BackendError::new(ErrorKind::Invalid, message)
            })?;
            Ok(format!("{}/{uuid}", self.rpc.host_name().await?))
        };
        self.host_identity.get_or_try_init(read).await.map(String::as_str)
    }
}

pub struct Sessions {
    pub transport: Transport,
    notify: Notify,
    last: Mutex<Option<Attempt>>,
}

/// A session, or why there is none and when to try again.
type Attempt = Result<Arc<Session>, (BackendError, Instant)>;

impl Sessions {
    pub fn new(transport: Transport, notify: Notify) -> Self {
        Self { transport, notify, last: Mutex::default() }
    }

    pub async fn current(&self) -> Result<Arc<Session>, BackendError> {
        let mut last = self.last.lock().await;
        match &*last {
            Some(Ok(session)) if session.rpc.is_open() => return Ok(session.clone()),
            Some(Err((error, retry_at))) if Instant::now() < *retry_at => return Err(error.clone()),
            _ => {}
        }
        let opened = self.open().await;
        *last = Some(opened.clone().map_err(|error| {
            let is_denied = error.kind == ErrorKind::Denied;
            (error, Instant::now() + if is_denied { DENIED_SPACING } else { RETRY_SPACING })
        }));
        if opened.is_ok() {
            tracing::info!("connected to libvirt");
            (self.notify)(News::Connected);
        }
        opened
    }

    /// A connection for one long call, which would otherwise take one of a session's few.
    pub async fn spare(&self) -> Result<Connection, BackendError> {
        let rpc = Connection::start(self.transport.connect().await?, |_| ());
        rpc.open(&self.transport.driver_uri).await.map(|()| rpc)
    }

    async fn open(&self) -> Result<Arc<Session>, BackendError> {
        let stream = self.transport.connect().await?;
        let inventory = Arc::<Inventory>::default();
        let (known, notify) = (inventory.clone(), self.notify.clone());
        let rpc = Connection::start(stream, move |event| {
            let uuid = match event {
                Event::PoolOrNetwork | Event::Closed => return notify(News::Estate),
                Event::DomainState(uuid) => uuid,
                Event::DomainShutdown { uuid, is_by_host } => {
                    known.note_shutdown(uuid, is_by_host);
                    uuid
                }
                Event::DomainDefinition(uuid) => {
                    known.invalidate(uuid);
                    uuid
                }
            };
            if let Some(mark) = known.last_mark(uuid) {
                notify(News::Vm(&mark.identity));
            }
        });
        rpc.open(&self.transport.driver_uri).await.map_err(|error| {
            // Whatever it was, it says nothing about any VM.
            let kind = if error.is_outage() { error.kind } else { ErrorKind::Unreachable };
            BackendError::new(kind, error.message).during("open libvirt")
        })?;
        Ok(Arc::new(Session { rpc, inventory, host_identity: OnceCell::new() }))
    }
}
