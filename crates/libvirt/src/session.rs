//! The one connection to the host, opened again whenever it is needed.

use std::sync::Arc;
use std::time::Duration;

use banlieue_provider::{
    BackendError, BackendEvent, During, ErrorKind, Notify, RetryPause, failure,
};
use tokio::sync::{Mutex, OnceCell};

use crate::Result;
use crate::inventory::Inventory;
use crate::rpc::{Connection, Event};
use crate::transport::Transport;
use crate::xml::{self, Query};

/// Hosts ban clients that keep failing to log in. New credentials do not wait for this.
const DENIED_SPACING: Duration = Duration::from_secs(20);

/// It is empty in a backend that another host's provider has opened.
pub type PeerSlot = Arc<std::sync::OnceLock<Arc<dyn banlieue_provider::Peers<crate::Libvirt>>>>;

pub struct Session {
    pub rpc: Connection,
    /// It goes with the connection, since only that connection's events keep it true.
    pub inventory: Arc<Inventory>,
    pub log_readers: crate::serial_log::Readers,
    pub peers: PeerSlot,
    host_identity: OnceCell<String>,
}

impl Session {
    /// The host's name and UUID, joined by a slash.
    pub async fn host_identity(&self) -> Result<&str> {
        let read = || async {
            let capabilities = self.rpc.capabilities().await?;
            let uuid = xml::parse(&capabilities)?.root_element().get("host/uuid").map(String::from);
            let uuid = uuid.ok_or_else(|| {
                failure!(Invalid, "libvirt gives the host no UUID; set host_uuid in libvirtd.conf")
            })?;
            Ok(format!("{}/{uuid}", self.rpc.host_name().await?))
        };
        self.host_identity.get_or_try_init(read).await.map(String::as_str)
    }
}

pub struct Sessions {
    pub transport: Transport,
    pub peers: PeerSlot,
    notify: Notify,
    last: Mutex<Option<Arc<Session>>>,
    pause: RetryPause,
}

impl Sessions {
    pub fn new(transport: Transport, notify: Notify) -> Self {
        Self {
            transport,
            notify,
            peers: PeerSlot::default(),
            last: Mutex::default(),
            pause: RetryPause::default(),
        }
    }

    pub async fn current(&self) -> Result<Arc<Session>> {
        let mut last = self.last.lock().await;
        last.take_if(|session| !session.rpc.is_open());
        if let Some(session) = &*last {
            return Ok(session.clone());
        }
        self.pause.check()?;
        let session = self.open().await.map_err(|error| {
            let is_denied = error.kind == ErrorKind::Denied;
            self.pause.start(error, if is_denied { DENIED_SPACING } else { RetryPause::OUTAGE })
        })?;
        tracing::info!("connected to libvirt");
        (self.notify)(BackendEvent::Connected);
        Ok(last.insert(session).clone())
    }

    /// A connection for one long call, which would otherwise take one of a session's few.
    pub async fn spare(&self) -> Result<Connection> {
        let rpc = Connection::start(self.transport.connect().await?, |_| ());
        rpc.open(&self.transport.driver_uri).await.map(|()| rpc)
    }

    async fn open(&self) -> Result<Arc<Session>> {
        let stream = self.transport.connect().await?;
        let inventory = Arc::<Inventory>::default();
        let known = inventory.clone();
        let notify = self.notify.clone();
        let rpc = Connection::start(stream, move |event| {
            let uuid = match event {
                Event::PoolOrNetwork | Event::Closed => {
                    return notify(BackendEvent::Infrastructure);
                }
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
                notify(BackendEvent::Vm(&mark.identity));
            }
        });
        rpc.open(&self.transport.driver_uri)
            .await
            .map_err(BackendError::into_outage)
            .during("open libvirt")?;
        Ok(Arc::new(Session {
            rpc,
            inventory,
            log_readers: Default::default(),
            peers: self.peers.clone(),
            host_identity: OnceCell::new(),
        }))
    }
}
