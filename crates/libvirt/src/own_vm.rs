//! A domain that still carries the machine's mark, freshly read.

use std::sync::Arc;

use banlieue_provider::{BackendError, Vm};

use crate::backend::Libvirt;
use crate::domain::{Definition, DomainMark, Drive};
use crate::rpc::Domain;
use crate::session::Session;
use crate::{MachineScope, Result};

pub struct OwnVm<'a> {
    pub session: Arc<Session>,
    pub scope: &'a MachineScope<'a>,
    pub domain: Domain,
    pub mark: DomainMark,
    /// With the secrets that a new definition must keep.
    pub stored_xml: String,
    /// For the next start.
    pub stored: Definition,
    /// The running domain's, if it runs.
    pub present: Definition,
}

impl Libvirt {
    pub(crate) async fn own<'a>(
        &self,
        scope: &'a MachineScope<'a>,
        vm: &Vm<Self>,
    ) -> Result<OwnVm<'a>> {
        OwnVm::read(self.session().await?, scope, &vm.handle.domain).await
    }
}

impl<'a> OwnVm<'a> {
    pub async fn read(
        session: Arc<Session>,
        scope: &'a MachineScope<'a>,
        known: &Domain,
    ) -> Result<Self> {
        let rpc = &session.rpc;
        let domain = rpc.domain_with(known.uuid).await?;
        let stored_xml = rpc.whole_domain_xml(&domain).await?;
        let stored = Definition::parse(&stored_xml)?.resolve(rpc, scope).await?;
        let Some(mark) =
            stored.checked_mark()?.cloned().filter(|mark| mark.common.identity == *scope.identity)
        else {
            return Err(BackendError::mark_lost(format_args!("the domain {}", domain.name)));
        };
        let present = if domain.is_active() {
            Definition::parse(&rpc.live_domain_xml(&domain).await?)?.resolve(rpc, scope).await?
        } else {
            stored.clone()
        };
        Ok(Self { session, scope, domain, mark, stored_xml, stored, present })
    }

    /// Those of the running domain, and then those of its next start.
    pub fn drives(&self) -> impl Iterator<Item = &Drive> {
        self.present.drives.iter().chain(&self.stored.drives)
    }
}
