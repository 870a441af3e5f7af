//! `qemu+tls`: both sides show a certificate.

use std::io;
use std::sync::Arc;

use banlieue_api::condition::{Problem, Reason};
use banlieue_provider::{Access, BackendError};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::endpoint::Peer;
use super::{Stream, denied, pem_text, unreachable};

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
/// libvirtd sends this byte once it has accepted the client's certificate.
const ACCEPTED: u8 = 1;

pub struct Client(TlsConnector);

impl Client {
    pub fn new(access: &Access) -> Result<Self, Problem> {
        let chain = certificates(access.credential(CERTIFICATE)?)
            .ok_or_else(|| access.invalid(CERTIFICATE, "holds no PEM certificate"))?;
        let key = PrivateKeyDer::from_pem_slice(pem_text(access.credential(KEY)?).as_bytes())
            .map_err(|_| access.invalid(KEY, "holds no unencrypted PEM private key"))?;

        let mut roots = RootCertStore::empty();
        let trusted = match &access.ca_bundle {
            Some(bundle) => certificates(bundle).unwrap_or_default(),
            None => rustls_native_certs::load_native_certs().certs,
        };
        roots.add_parsable_certificates(trusted);
        if roots.is_empty() {
            return Err(Problem::new(
                Reason::SecretInvalid,
                "there is no CA to trust; give its PEM certificate in spec.connection.caBundle",
            ));
        }

        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but the other choice is a large C build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder.with_root_certificates(roots).with_client_auth_cert(chain, key)
            })
            .map_err(|error| {
                access.invalid(KEY, &format!("cannot be used with {CERTIFICATE}: {error}"))
            })?;
        Ok(Self(TlsConnector::from(Arc::new(config))))
    }

    pub async fn connect(
        &self,
        peer: &Peer,
        stream: TcpStream,
    ) -> Result<Box<dyn Stream>, BackendError> {
        let name = ServerName::try_from(peer.host.clone())
            .map_err(|error| unreachable(format!("{}: {error}", peer.host)))?;
        let mut stream =
            self.0.connect(name, stream).await.map_err(|error| explain(peer, &error))?;
        match stream.read_u8().await {
            Ok(ACCEPTED) => Ok(Box::new(stream)),
            _ => Err(denied(format!(
                "{peer} does not accept the certificate in {CERTIFICATE}; it must be signed by the host's CA, \
                 and be allowed by its tls_allowed_dn_list"
            ))),
        }
    }
}

fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let found: Vec<_> =
        CertificateDer::pem_slice_iter(pem_text(pem).as_bytes()).collect::<Result<_, _>>().ok()?;
    (!found.is_empty()).then_some(found)
}

fn explain(peer: &Peer, error: &io::Error) -> BackendError {
    use rustls::CertificateError::{Expired, ExpiredContext};
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        // The library's own text has the time in it, and would change the condition at every try.
        Some(rustls::Error::InvalidCertificate(Expired | ExpiredContext { .. })) => {
            denied(format!("the certificate of {peer} has expired; renew it on the host"))
        }
        Some(rustls::Error::InvalidCertificate(fault)) => denied(format!(
            "the certificate of {peer} is not trusted ({fault}); spec.connection.caBundle must hold its CA, \
             and it must list {} as a subject alternative name",
            peer.host
        )),
        _ => unreachable(format!("TLS with {peer} failed: {error}")),
    }
}
