//! libvirt's connection URIs.

use std::fmt;

use url::{Host, Url};

#[derive(Debug, PartialEq)]
pub struct Endpoint {
    pub driver_uri: String,
    pub socket: Option<String>,
    pub route: Route,
}

#[derive(Debug, PartialEq)]
pub enum Route {
    Unix,
    Tcp(Peer),
    Tls(Peer),
    Ssh { peer: Peer, user: String },
}

#[derive(Debug, PartialEq)]
pub struct Peer {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} port {}", self.host, self.port)
    }
}

impl Endpoint {
    /// The error completes "the endpoint ...".
    pub fn parse(text: &str) -> Result<Self, String> {
        let url = Url::parse(text).map_err(|error| format!("is not a URL: {error}"))?;
        let host = url.host().map(|host| match host {
            Host::Ipv6(address) => address.to_string(),
            other => other.to_string(),
        });
        let peer = |host, port| Peer { host, port: url.port().unwrap_or(port) };
        let route = match (url.scheme(), host) {
            ("qemu" | "qemu+unix", None) => Route::Unix,
            ("qemu+tcp", Some(host)) => Route::Tcp(peer(host, 16509)),
            ("qemu" | "qemu+tls", Some(host)) => Route::Tls(peer(host, 16514)),
            ("qemu+ssh", Some(host)) => {
                let user = Some(url.username()).filter(|user| !user.is_empty()).unwrap_or("root");
                Route::Ssh { peer: peer(host, 22), user: user.into() }
            }
            _ => return Err("is not libvirt's; use qemu:///system, or qemu+ssh, qemu+tls or qemu+tcp with a host".into()),
        };
        let mut socket = None;
        for (name, value) in url.query_pairs() {
            if name != "socket" || matches!(route, Route::Tcp(_) | Route::Tls(_)) {
                return Err(format!(
                    "has the parameter {name}, which is not supported here; keys and CAs come from credentialsRef and caBundle"
                ));
            }
            socket = Some(value.into_owned());
        }
        match (url.path(), &socket) {
            ("/system", _) | ("/session", Some(_)) => {
                Ok(Self { driver_uri: format!("qemu://{}", url.path()), socket, route })
            }
            _ => Err("must have the path /system, or /session with a socket parameter".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_transport_has_its_defaults() {
        let peer = |host: &str, port| Peer { host: host.into(), port };
        let cases = [
            ("qemu:///system", Route::Unix),
            ("qemu+tcp://kvm/system", Route::Tcp(peer("kvm", 16509))),
            ("qemu://kvm/system", Route::Tls(peer("kvm", 16514))),
            ("qemu+tls://[fd00::1]:7/system", Route::Tls(peer("fd00::1", 7))),
            ("qemu+ssh://kvm/system", Route::Ssh { peer: peer("kvm", 22), user: "root".into() }),
            (
                "qemu+ssh://ops@kvm:2/system",
                Route::Ssh { peer: peer("kvm", 2), user: "ops".into() },
            ),
        ];
        for (text, route) in cases {
            assert_eq!(
                Endpoint::parse(text),
                Ok(Endpoint { driver_uri: "qemu:///system".into(), socket: None, route })
            );
        }
        assert_eq!(
            Endpoint::parse("qemu+unix:///system?socket=/a%20b").unwrap().socket.unwrap(),
            "/a b"
        );
    }

    #[test]
    fn what_would_be_ignored_is_refused() {
        let cases = [
            ("https://kvm/system", "is not libvirt's"),
            ("qemu+ssh://kvm", "path /system"),
            ("qemu+ssh://kvm/system?no_verify=1", "parameter no_verify"),
            ("qemu+tcp://kvm:99999/system", "invalid port"),
        ];
        for (text, expected) in cases {
            assert!(Endpoint::parse(text).unwrap_err().contains(expected), "{text}");
        }
    }
}
