//! The four ways to reach libvirtd.

mod endpoint;
mod known_hosts;
mod ssh;
mod tls;

use std::time::Duration;

use banlieue_api::condition::{Problem, Reason};
use banlieue_provider::{Access, failure};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

use self::endpoint::{Endpoint, Peer, Route};
use crate::Result;

const CONNECT_DEADLINE: Duration = Duration::from_secs(20);
/// The daemon's own socket or its proxy's, and that of a host that runs only the QEMU daemon.
const SYSTEM_SOCKETS: [&str; 2] =
    ["/var/run/libvirt/libvirt-sock", "/var/run/libvirt/virtqemud-sock"];

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Transport {
    /// What to open once connected, such as `qemu:///system`.
    pub driver_uri: String,
    sockets: Vec<String>,
    dialer: Dialer,
}

enum Dialer {
    Unix,
    Tcp(Peer),
    Tls(Peer, tls::Client),
    Ssh(Peer, Box<ssh::Client>),
}

impl Transport {
    pub fn needs_credentials(endpoint: &str) -> bool {
        Endpoint::parse(endpoint)
            .is_ok_and(|endpoint| matches!(endpoint.route, Route::Tls(_) | Route::Ssh { .. }))
    }

    /// Whether the endpoint is reached over the network with no encryption.
    pub fn is_plain(endpoint: &str) -> bool {
        Endpoint::parse(endpoint).is_ok_and(|endpoint| matches!(endpoint.route, Route::Tcp(_)))
    }

    pub fn new(access: &Access) -> Result<Self, Problem> {
        let Endpoint { driver_uri, socket, route } = Endpoint::parse(&access.connection.endpoint)
            .map_err(|fault| {
            Problem::new(Reason::ConnectFailed, format!("spec.connection.endpoint {fault}"))
        })?;
        let dialer = match route {
            Route::Unix => Dialer::Unix,
            Route::Tcp(peer) => Dialer::Tcp(peer),
            Route::Tls(peer) => Dialer::Tls(peer, tls::Client::new(access)?),
            Route::Ssh { peer, user } => {
                Dialer::Ssh(peer, Box::new(ssh::Client::new(access, user)?))
            }
        };
        let sockets =
            socket.map_or_else(|| SYSTEM_SOCKETS.map(Into::into).to_vec(), |socket| vec![socket]);
        Ok(Self { driver_uri, sockets, dialer })
    }

    pub fn uses_plain_tcp(&self) -> bool {
        matches!(self.dialer, Dialer::Tcp(_))
    }

    pub fn uses_tls(&self) -> bool {
        matches!(self.dialer, Dialer::Tls(..))
    }

    pub async fn connect(&self) -> Result<Box<dyn Stream>> {
        let connect = async {
            match &self.dialer {
                Dialer::Unix => self.connect_locally().await,
                Dialer::Tcp(peer) => Ok(Box::new(dial(peer).await?) as Box<dyn Stream>),
                Dialer::Tls(peer, client) => client.connect(peer, dial(peer).await?).await,
                Dialer::Ssh(peer, client) => {
                    client.connect(peer, dial(peer).await?, &self.sockets).await
                }
            }
        };
        let late = |_| {
            failure!(
                Unreachable,
                "no connection within {} s; check the address and any firewall",
                CONNECT_DEADLINE.as_secs()
            )
        };
        tokio::time::timeout(CONNECT_DEADLINE, connect).await.map_err(late)?
    }

    async fn connect_locally(&self) -> Result<Box<dyn Stream>> {
        let mut failures = Vec::new();
        for socket in &self.sockets {
            match UnixStream::connect(socket).await {
                Ok(stream) => return Ok(Box::new(stream)),
                Err(error) => failures.push(format!("{socket}: {error}")),
            }
        }
        Err(failure!(
            Unreachable,
            "cannot connect to {}; check that libvirtd runs where the provider does",
            failures.join(", or ")
        ))
    }
}

async fn dial(peer: &Peer) -> Result<TcpStream> {
    let failed = |error| {
        failure!(
            Unreachable,
            "cannot connect to {peer}: {error}; check that the host listens there"
        )
    };
    let stream = TcpStream::connect((peer.host.as_str(), peer.port)).await.map_err(failed)?;
    stream.set_nodelay(true).map_err(failed)?;
    Ok(stream)
}
