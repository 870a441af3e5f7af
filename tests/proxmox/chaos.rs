use anyhow::Result;
use banlieue_lab::proxy::Proxy;
use banlieue_lab::pve;

use super::LocalStorage;
use super::migrations::Nodes;
use crate::chaos::ChaosTarget;
use crate::conformance::{Hypervisor, SeenVm};
use crate::rig::PROVIDER;

// Local storage takes the most steps, and a password's ticket can expire.
chaos_suite!(Nodes<LocalStorage>);

impl ChaosTarget for Nodes<LocalStorage> {
    fn stop_providers(&mut self) -> Vec<(&'static str, Proxy)> {
        self.0.provider_process = None;
        vec![(PROVIDER, self.0.hypervisor.proxy().clone())]
    }

    fn restart_backend(&self) -> Result<()> {
        self.0.simulator().map(|simulator| simulator.expire_tickets_of(pve::USER))
    }

    fn destroy_foreign_vm(&self, vm: &SeenVm) -> Result<()> {
        self.0.hypervisor.unregister(vm)
    }
}
