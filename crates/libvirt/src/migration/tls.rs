//! Whether QEMU encrypts a migration, and what a host needs for that.

use banlieue_api::provider::{MigrationTransport, Provider};
use banlieue_provider::{BackendError, ErrorKind};

use crate::Result;
use crate::folder::Folder;
use crate::rpc::{Connection, MigrationRequest};
use crate::transport::Transport;

/// Where libvirt looks unless `qemu.conf` names another directory. The first that exists counts.
const DIRECTORIES: [&str; 2] = ["/etc/pki/libvirt-migrate", "/etc/pki/qemu"];
const FILES: [&str; 5] =
    ["ca-cert.pem", "server-cert.pem", "server-key.pem", "client-cert.pem", "client-key.pem"];
const OPT_OUT: &str =
    "to migrate unencrypted, set spec.libvirt.migrationTransport to Plain on both Providers";

/// Either host can insist on it.
pub(super) fn is_required_by(provider: &Provider) -> bool {
    match provider.spec.libvirt.migration_transport {
        Some(transport) => transport == MigrationTransport::Tls,
        None => !Transport::is_plain(&provider.spec.connection.endpoint),
    }
}

pub(super) fn add_remedy(request: &MigrationRequest, mut error: BackendError) -> BackendError {
    if request.lacks_certificates(&error) {
        error.message = format!(
            "{error}; QEMU needs {} from one CA in /etc/pki/qemu on both hosts; {OPT_OUT}",
            FILES.join(", ")
        );
    }
    error
}

/// Says which files the host lacks. libvirt does not show `qemu.conf`, and only a migration proves
/// that the certificates are valid.
pub async fn warning(rpc: &Connection) -> Result<Option<String>> {
    let mut directory = DIRECTORIES[1];
    let mut lacking = Vec::from(FILES);
    for candidate in DIRECTORIES {
        match file_names(rpc, candidate).await {
            Ok(names) => {
                directory = candidate;
                lacking.retain(|file| !names.iter().any(|name| name == file));
                break;
            }
            // This is how libvirt answers for a directory that is not there.
            Err(error) if error.kind == ErrorKind::Invalid => {}
            Err(error) if error.is_unanswered() => {
                return Err(error);
            }
            Err(error) => {
                return Ok(Some(format!(
                    "cannot tell whether QEMU has the certificates that a migration needs: {error}"
                )));
            }
        }
    }
    Ok((!lacking.is_empty()).then(|| {
        format!(
            "QEMU encrypts migrations, and {directory} lacks {}. Unless qemu.conf names another directory, \
             no VM can migrate from or to this host until you add them; {OPT_OUT}",
            lacking.join(", ")
        )
    }))
}

async fn file_names(rpc: &Connection, directory: &str) -> Result<Vec<String>> {
    let folder = Folder::around(rpc, &format!("{directory}/{}", FILES[0])).await?;
    let volumes = rpc.volumes(&folder.pool).await;
    folder.close().await?;
    Ok(volumes?.into_iter().map(|volume| volume.name).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_a_plain_endpoint_or_the_setting_turns_encryption_off() {
        let is_required = |scheme: &str, transport: Value| {
            let spec = json!({
                "providerClassRef": {"name": "libvirt"},
                "connection": {"endpoint": format!("{scheme}://kvm/system")},
                "libvirt": {"migrationTransport": transport},
            });
            is_required_by(&Provider::new("kvm", serde_json::from_value(spec).unwrap()))
        };
        let by_default = |scheme| is_required(scheme, Value::Null);
        assert_eq!(["qemu+ssh", "qemu+tls", "qemu+tcp"].map(by_default), [true, true, false]);
        assert!(!is_required("qemu+ssh", json!("Plain")));
        assert!(is_required("qemu+tcp", json!("TLS")));
    }
}
