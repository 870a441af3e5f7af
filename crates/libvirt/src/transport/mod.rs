//! The four ways to reach libvirtd.

mod endpoint;
mod known_hosts;
mod ssh;
mod tls;

use std::time::Duration;

use banlieue_api::condition::{Problem, Reason};
use banlieue_provider::{Access, Stream, bail, failure};
use tokio::net::{TcpStream, UnixStream};

use self::endpoint::{Endpoint, Peer, Route};
use crate::Result;

const CONNECT_DEADLINE: Duration = Duration::from_secs(20);
const PROBE_DEADLINE: Duration = Duration::from_secs(5);
/// The daemon's own socket or its proxy's, and that of a host that runs only the QEMU daemon.
const SYSTEM_SOCKETS: [&str; 2] =
    ["/var/run/libvirt/libvirt-sock", "/var/run/libvirt/virtqemud-sock"];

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
        let closed = |cause| match &self.dialer {
            Dialer::Unix => {
                failure!(Unreachable, "{cause}; check that libvirtd runs where the provider does")
            }
            _ => failure!(
                Unreachable,
                "{cause}; check that libvirtd runs, and that sshd allows AllowStreamLocalForwarding"
            ),
        };
        self.connect_to(&self.sockets).await?.map_err(closed)
    }

    /// A host that refuses the connection is alive, and so are its guests. So is one that we run on.
    pub async fn is_silent(&self) -> bool {
        use std::io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        let (Dialer::Tcp(peer) | Dialer::Tls(peer, _) | Dialer::Ssh(peer, _)) = &self.dialer else {
            return false;
        };
        // A name that does not resolve says nothing about the host.
        let Ok(addresses) = tokio::net::lookup_host((peer.host.as_str(), peer.port)).await else {
            return false;
        };
        let probe =
            async |address| match tokio::time::timeout(PROBE_DEADLINE, TcpStream::connect(address))
                .await
            {
                Ok(Ok(_)) => false,
                Ok(Err(error)) => {
                    matches!(error.kind(), HostUnreachable | NetworkUnreachable | TimedOut)
                }
                Err(_) => true,
            };
        let probes = Vec::from_iter(addresses.map(probe));
        futures::future::join_all(probes).await.into_iter().all(|is_silent| is_silent)
    }

    /// For a socket of QEMU's own, such as that of a screen.
    pub async fn connect_to_qemu(&self, socket: &str) -> Result<Box<dyn Stream>> {
        if matches!(self.dialer, Dialer::Tcp(_) | Dialer::Tls(..)) {
            bail!(
                Unsupported,
                "libvirt's VNC needs a Provider that connects by qemu+ssh; use banlieue screenshot"
            );
        }
        self.connect_to(&[socket.into()]).await?.map_err(|cause| {
            failure!(Denied, "{cause}; add the Provider's user to the group that QEMU runs as, and let sshd forward sockets")
        })
    }

    /// The inner error says that the host was reached, and none of the sockets.
    async fn connect_to(&self, sockets: &[String]) -> Result<Result<Box<dyn Stream>, String>> {
        let connect = async {
            match &self.dialer {
                Dialer::Unix => Ok(connect_locally(sockets).await),
                Dialer::Tcp(peer) => Ok(Ok(Box::new(dial(peer).await?) as Box<dyn Stream>)),
                Dialer::Tls(peer, client) => client.connect(peer, dial(peer).await?).await.map(Ok),
                Dialer::Ssh(peer, client) => {
                    let stream = client.connect(peer, dial(peer).await?, sockets).await?;
                    Ok(stream
                        .ok_or_else(|| format!("{peer} cannot reach {}", sockets.join(" or "))))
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
}

async fn connect_locally(sockets: &[String]) -> Result<Box<dyn Stream>, String> {
    let mut failures = Vec::new();
    for socket in sockets {
        match UnixStream::connect(socket).await {
            Ok(stream) => return Ok(Box::new(stream)),
            Err(error) => failures.push(format!("{socket}: {error}")),
        }
    }
    Err(format!("cannot connect to {}", failures.join(", or ")))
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
