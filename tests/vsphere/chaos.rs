use anyhow::Result;
use banlieue_lab::proxy::Proxy;

use super::migrations::Clusters;
use crate::chaos::ChaosTarget;
use crate::conformance::{Hypervisor, SeenVm};
use crate::rig::PROVIDER;

chaos_suite!(Clusters);

impl ChaosTarget for Clusters {
    fn stop_providers(&mut self) -> Vec<(&'static str, Proxy)> {
        self.0.provider_process = None;
        vec![(PROVIDER, self.0.hypervisor.proxy().clone())]
    }

    fn restart_backend(&self) -> Result<()> {
        self.0.hypervisor.front.expire_login_before("<RetrieveProperties");
        Ok(())
    }

    fn destroy_foreign_vm(&self, vm: &SeenVm) -> Result<()> {
        self.0.hypervisor.govc_on(vm, "vm.destroy @").map(drop)
    }
}
