//! Works out the backend and the canonical URL from an endpoint as a user typed it.

use std::net::Ipv6Addr;

use anyhow::{Context, Result, bail, ensure};
use url::Url;

const PROXMOX_PORT: u16 = 8006;

/// `user` is the one to log in as, if that is known yet.
pub fn correct<'a>(typed: &str, backend: Option<&'a str>, user: &str) -> Result<(&'a str, String)> {
    let typed = typed.trim();
    let (scheme, rest) = typed.split_once("://").unwrap_or(("", typed));
    let scheme = scheme.to_ascii_lowercase();
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (login, host) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    ensure!(
        !login.contains(':'),
        "the endpoint has a password in it; remove it, and set BANLIEUE_PASSWORD"
    );
    let host = host.parse::<Ipv6Addr>().map_or(host.into(), |address| format!("[{address}]"));
    let has_port = host.rsplit(']').next().is_some_and(|end| end.contains(':'));
    let backend = match (backend, &*scheme) {
        (Some(given), _) => given,
        (_, "ssh") => "libvirt",
        _ if scheme.starts_with("qemu") => "libvirt",
        _ if host.ends_with(&format!(":{PROXMOX_PORT}"))
            || path.contains("/api2")
            || path.contains("#v1") =>
        {
            "proxmox"
        }
        _ if path.starts_with("/sdk") || path.starts_with("/ui") => "vsphere",
        _ if user.contains('!') || user.ends_with("@pve") || user.ends_with("@pam") => "proxmox",
        _ if user.to_lowercase().contains("vsphere.local") => "vsphere",
        _ => bail!(
            "cannot tell the backend from the endpoint; add --backend libvirt, proxmox or vsphere"
        ),
    };
    let unreadable = || "the endpoint is not a valid address; write it as https://HOST:8006, https://HOST/sdk or qemu+ssh://USER@HOST/system";
    if backend == "libvirt" {
        let scheme = if scheme.starts_with("qemu") { &scheme } else { "qemu+ssh" };
        let mut url =
            Url::parse(&format!("{scheme}://{login}{host}{path}")).ok().with_context(unreadable)?;
        let path = Some(url.path().trim_end_matches('/'))
            .filter(|path| !path.is_empty())
            .unwrap_or("/system")
            .to_owned();
        url.set_path(&path);
        return Ok((backend, url.into()));
    }
    ensure!(["", "http", "https"].contains(&&*scheme) && !host.is_empty(), unreadable());
    let url = Url::parse(&format!("https://{host}{path}")).ok().with_context(unreadable)?;
    let origin = url.origin().ascii_serialization();
    if backend == "vsphere" {
        return Ok((backend, format!("{origin}/sdk")));
    }
    let prefix = url.path().split("/api2").next().unwrap_or_default().trim_end_matches('/');
    let port = if has_port { String::new() } else { format!(":{PROXMOX_PORT}") };
    Ok((backend, format!("{origin}{port}{prefix}")))
}

#[cfg(test)]
mod tests {
    use super::correct;

    #[test]
    fn endpoints_are_taken_as_people_type_them() {
        let cases = [
            ("https://pve.example:8006/", "", "https://pve.example:8006"),
            ("pve.example", "ops@pve!token", "https://pve.example:8006"),
            ("HTTP://pve.example/api2/json/", "", "https://pve.example:8006"),
            ("https://pve.example:443/pve/api2/json", "", "https://pve.example/pve"),
            ("https://pve.example:8006/#v1:0:18:4:::", "", "https://pve.example:8006"),
            ("2001:db8::1", "root@pam", "https://[2001:db8::1]:8006"),
            (" [2001:db8::1]:8006\n", "", "https://[2001:db8::1]:8006"),
            ("vc.example/", "Administrator@VSPHERE.LOCAL", "https://vc.example/sdk"),
            ("https://vc.example:8443/ui/app/home", "", "https://vc.example:8443/sdk"),
            ("https://[::1]/sdk/", "", "https://[::1]/sdk"),
            ("qemu+ssh://ops@kvm.example", "", "qemu+ssh://ops@kvm.example/system"),
            ("ssh://ops@2001:db8::1/system/", "", "qemu+ssh://ops@[2001:db8::1]/system"),
            (
                "qemu+unix:///system?socket=/run/a.sock",
                "",
                "qemu+unix:///system?socket=/run/a.sock",
            ),
        ];
        for (typed, user, expected) in cases {
            assert_eq!(correct(typed, None, user).unwrap().1, expected);
        }
    }

    #[test]
    fn what_is_unclear_or_secret_is_refused_and_not_repeated() {
        let refusal = |typed| correct(typed, None, "").unwrap_err().to_string();
        assert!(refusal("host.example").contains("--backend"));
        assert!(refusal("ftp://host/sdk").contains("https://HOST:8006"));
        let secret = refusal("https://root:hunter2@host:8006");
        assert!(secret.contains("BANLIEUE_PASSWORD") && !secret.contains("hunter2"));
    }
}
