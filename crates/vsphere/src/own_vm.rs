//! A machine's own VM. Every change to it starts from a fresh read that checks the mark, and is
//! guarded by the `changeVersion` of that read.

use banlieue_provider::{BackendError, Vm};

use crate::configure::guarded;
use crate::mark::MachineMark;
use crate::soap::{Object, Ref, Xml};
use crate::watch::VCenter;
use crate::{MachineScope, Result, VSphere, mark_state, observe};

#[derive(Clone, Copy)]
pub struct OwnVm<'a> {
    pub vcenter: &'a VCenter,
    pub scope: &'a MachineScope<'a>,
    pub this: &'a Ref,
}

impl VSphere {
    pub(crate) fn own<'a>(&'a self, scope: &'a MachineScope<'a>, vm: &'a Vm<Self>) -> OwnVm<'a> {
        OwnVm { vcenter: &self.vcenter, scope, this: &vm.handle }
    }
}

impl OwnVm<'_> {
    /// Fails unless the VM still has the machine's mark.
    pub async fn read(self) -> Result<(Object, MachineMark)> {
        let vm = observe::read(self.vcenter, self.this).await?;
        match mark_state::read(&vm)?.filter(|mark| mark.common.identity() == *self.scope.identity) {
            Some(mark) => Ok((vm, mark)),
            None => Err(BackendError::mark_lost(format_args!("the VM {}", vm.name()))),
        }
    }

    pub async fn reconfigure(self, spec: Xml) -> Result<()> {
        self.vcenter.soap.reconfigure(self.this, spec).await
    }

    pub async fn write_mark(self, seen: &Object, mark: &MachineMark) -> Result<()> {
        self.reconfigure(guarded(seen).child(mark.option())).await
    }
}
