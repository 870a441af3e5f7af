//! An observed VM, with what only its backend understands.

use std::ops::{Deref, DerefMut};

use banlieue_api::blueprint::Machine;

use crate::{Backend, ObservedVm};

pub struct Observation<B: Backend> {
    pub vms: Vec<Vm<B>>,
    /// A task or a locked stub that may yet become, or remove, the machine's VM.
    pub in_flight: Option<String>,
}

pub struct Vm<B: Backend> {
    pub observed: ObservedVm,
    pub handle: B::Handle,
    pub details: <B::Machine as Machine>::Details,
}

impl<B: Backend> Deref for Vm<B> {
    type Target = ObservedVm;

    fn deref(&self) -> &ObservedVm {
        &self.observed
    }
}

impl<B: Backend> DerefMut for Vm<B> {
    fn deref_mut(&mut self) -> &mut ObservedVm {
        &mut self.observed
    }
}
