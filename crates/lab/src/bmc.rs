//! A host's BMC: OpenStack's Redfish emulator, which tells the lab when to cut the host's power.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Weak};

use anyhow::Result;
use serde_json::{Value, json};

use crate::host::Host;
use crate::http::{Request, Response, Service, certificates, serve};
use crate::process::{Daemon, poll, shell};
use crate::state;

pub const USERNAME: &str = "admin";
pub const PASSWORD: &str = "pässword";

pub struct Bmc {
    port: u16,
    _emulator: Daemon,
}

struct PowerSupply(Weak<Host>);

impl Service for PowerSupply {
    /// The emulator waits for this before it shows the new state.
    fn answer(&self, request: Request) -> Option<Response> {
        if serde_json::from_slice::<Value>(&request.body).ok()?["power_state"] == "Off" {
            self.0.upgrade()?.power_off().ok()?;
        }
        Some(Response { status: 200, reason: "OK".into(), ..Response::default() })
    }
}

impl Bmc {
    pub fn start(host: &Arc<Host>) -> Result<Self> {
        let name = format!("bmc{}", host.number);
        let folder = state(&name)?;
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder)?;
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let power_supply = listener.local_addr()?;
        serve(listener, PowerSupply(Arc::downgrade(host)))?;
        fs::write(folder.join("tls.crt"), &certificates()?.certificate)?;
        fs::write(folder.join("tls.key"), &certificates()?.key)?;
        let hash = format!(
            "import bcrypt; print(bcrypt.hashpw('{PASSWORD}'.encode(), bcrypt.gensalt(4)).decode())"
        );
        fs::write(
            folder.join("users"),
            format!("{USERNAME}:{}\n", shell(&format!("lab-python -c \"{hash}\""))?),
        )?;
        let (path, port) = (folder.display(), 18000 + u16::from(host.number));
        let system = json!({"uuid": format!("6f1c1c5e-7a0b-4d3e-9a11-{:012}", host.number), "name": name, "power_state": "On", "external_notifier": 1, "nics": []});
        let settings = format!(
            "SUSHY_EMULATOR_FAKE_DRIVER = True\nSUSHY_EMULATOR_FAKE_SYSTEMS = [{system}]\n\
             SUSHY_EMULATOR_STATE_DIR = '{path}'\nSUSHY_EMULATOR_AUTH_FILE = '{path}/users'\n\
             SUSHY_EMULATOR_SSL_CERT = '{path}/tls.crt'\nSUSHY_EMULATOR_SSL_KEY = '{path}/tls.key'\n\
             SUSHY_EMULATOR_LISTEN_IP = '127.0.0.1'\nSUSHY_EMULATOR_LISTEN_PORT = {port}\n\
             EXTERNAL_NOTIFICATION_URL = 'https://{power_supply}/'\n"
        );
        fs::write(folder.join("settings.py"), settings)?;
        let emulator = Daemon::start(
            &name,
            Command::new("sushy-emulator").arg("--config").arg(folder.join("settings.py")),
        )?;
        poll(|| Ok(TcpStream::connect(("127.0.0.1", port))?))?;
        Ok(Self { port, _emulator: emulator })
    }

    /// As a person at the rack would. The emulator starts over, since it would otherwise not notice.
    pub fn power_on(self, host: &Arc<Host>) -> Result<Self> {
        drop(self);
        let bmc = Self::start(host)?;
        host.set_link(true)?;
        host.power_on().map(|()| bmc)
    }

    /// For an entry of `spec.fencing`. The Secret `bmc` must have the login.
    pub fn connection(&self) -> Result<Value> {
        Ok(json!({
            "endpoint": format!("https://127.0.0.1:{}", self.port),
            "credentialsRef": {"name": "bmc"},
            "caBundle": {"inline": certificates()?.ca},
        }))
    }
}
