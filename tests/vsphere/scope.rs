//! One test's VMs in a vCenter that may hold others, as `govc` shows them.

use anyhow::{Context, Result};
use banlieue_lab::kubectl::text;
use banlieue_lab::vcsim::Govc;
use serde_json::Value;

use crate::conformance::SeenVm;

pub struct TestScope {
    pub govc: Govc,
    /// As in the file for `make test-live`.
    pub settings: Value,
    pub namespace: String,
    /// What was there before the test, and is never touched.
    earlier_vms: Vec<Value>,
    earlier_files: Vec<String>,
    /// Whether others use the vCenter too. What the test leaves is then removed after it.
    is_live: bool,
}

impl TestScope {
    pub fn new(mut govc: Govc, settings: Value, namespace: &str, is_live: bool) -> Result<Self> {
        let network = settings["network"]
            .get("portGroup")
            .unwrap_or(&settings["network"]["distributedPortGroup"]);
        govc.environment.extend([
            ("GOVC_DATACENTER", text(&settings["datacenter"])),
            ("GOVC_DATASTORE", text(&settings["storage"]["datastore"])),
            ("GOVC_RESOURCE_POOL", format!("{}/Resources", text(&settings["cluster"]))),
            ("GOVC_NETWORK", text(network)),
        ]);
        let (earlier_vms, earlier_files) = Default::default();
        let mut scope = Self {
            govc,
            settings,
            namespace: namespace.into(),
            earlier_vms,
            earlier_files,
            is_live: false,
        };
        scope.earlier_vms = scope.all()?.iter().map(|vm| vm["self"].clone()).collect();
        (scope.earlier_files, scope.is_live) =
            (scope.disks_on(&text(&scope.settings["storage"]["datastore"]))?, is_live);
        Ok(scope)
    }

    fn all(&self) -> Result<Vec<Value>> {
        self.govc.collect("-type m / name runtime.powerState config.instanceUuid config.template config.files.vmPathName")
    }

    /// An unfinished VM counts too, or one that was left behind would go unseen.
    fn is_own(&self, vm: &Value) -> bool {
        let is_named = text(&vm["name"]).ends_with(&format!(".{}", self.namespace));
        !self.earlier_vms.contains(&vm["self"])
            && vm["config.template"] != true
            && (is_named || !self.is_live)
    }

    pub fn object(&self, vm: &SeenVm) -> Result<Value> {
        let mut all = self.all()?.into_iter();
        all.find(|found| found["config.instanceUuid"] == vm.id).context("no such VM")
    }

    pub fn path(&self, vm: &SeenVm) -> Result<String> {
        self.govc.path_of(&self.object(vm)?)
    }

    pub fn vms(&self) -> Result<Vec<SeenVm>> {
        let describe = |vm: &Value| {
            let power = match vm["runtime.powerState"].as_str() {
                Some("poweredOn") => "PoweredOn",
                Some("suspended") => "Suspended",
                _ => "PoweredOff",
            };
            SeenVm { name: text(&vm["name"]), id: text(&vm["config.instanceUuid"]), power }
        };
        let mut vms: Vec<_> =
            self.all()?.iter().filter(|vm| self.is_own(vm)).map(describe).collect();
        vms.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(vms)
    }

    /// Each with when it was written, which on vcsim is when it was made.
    pub fn disks_on(&self, datastore: &str) -> Result<Vec<String>> {
        let folders: Vec<Value> =
            serde_json::from_str(&self.govc.run("datastore.ls -R -l -json -ds", &[datastore])?)?;
        let files = folders.iter().flat_map(|folder| {
            folder["File"].as_array().into_iter().flatten().map(move |file| (folder, file))
        });
        let disks = files.filter(|(_, file)| {
            text(&file["Path"]).ends_with(".vmdk") && !text(&file["Path"]).contains("-flat.")
        });
        let describe = |(folder, file): (&Value, &Value)| {
            let folder = text(&folder["FolderPath"]);
            let made = if self.is_live { String::new() } else { text(&file["Modification"]) };
            format!(
                "{}/{} {made}",
                folder.rsplit(']').next().unwrap_or_default().trim_matches([' ', '/']),
                text(&file["Path"])
            )
        };
        let mut disks: Vec<_> = disks.map(describe).collect();
        disks.sort();
        Ok(disks)
    }

    pub fn files(&self) -> Result<Vec<String>> {
        let others: Vec<_> = self
            .all()?
            .iter()
            .filter(|vm| !self.is_own(vm))
            .map(|vm| text(&vm["config.files.vmPathName"]))
            .collect();
        let mut files = self.disks_on(&text(&self.settings["storage"]["datastore"]))?;
        files.retain(|file| {
            let path = file.rsplit_once(' ').map_or("", |(path, _)| path);
            let folder = file.split('/').next().unwrap_or_default();
            !self.earlier_files.iter().any(|earlier| earlier.starts_with(path))
                && !others.iter().any(|home| home.contains(&format!("] {folder}/")))
        });
        Ok(files)
    }

    pub fn make(&self, name: &str, flags: &str) -> Result<SeenVm> {
        self.govc.run(&format!("vm.create -on=false -m 64 {flags}"), &[name])?;
        self.vms()?.into_iter().find(|vm| vm.name == name).context("no such VM")
    }

    fn clean_up(&self) -> Result<()> {
        self.all()?
            .iter()
            .filter(|vm| self.is_own(vm))
            .try_for_each(|vm| self.govc.run("vm.destroy", &[&self.govc.path_of(vm)?]).map(drop))?;
        self.govc.run("session.logout", &[]).map(drop)
    }
}

impl Drop for TestScope {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.is_live.then(|| self.clean_up()) {
            eprintln!("remove the VMs called *.{} by hand: {error:#}", self.namespace);
        }
    }
}
