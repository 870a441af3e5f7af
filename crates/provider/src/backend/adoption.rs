//! The capability to take over a VM that exists.

use async_trait::async_trait;

use crate::{Backend, MachineScope, Result, VmOwner};

#[async_trait]
pub trait Adoption<B: Backend>: Sync {
    /// Who owns the VM that `adopt.id` names.
    async fn owner_of(&self, id: &str) -> Result<VmOwner>;

    /// Marks that VM as the machine's, if it still has no other mark, and changes nothing else.
    async fn adopt(&self, scope: &MachineScope<'_, B>, id: &str) -> Result<()>;
}
