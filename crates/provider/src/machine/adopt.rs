//! Takes over a VM that exists. Nothing but its mark is changed.

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::names::annotation;
use banlieue_runtime::Error;
use serde_json::json;

use super::{Outcome, Pass, Reach};
use crate::{Backend, VmOwner};

impl<B: Backend> Pass<'_, B> {
    /// Says how the pass ends, unless the VM has been marked.
    pub(super) async fn adopt(
        &mut self,
        reach: &Reach<B>,
        id: &str,
    ) -> Result<Option<Outcome>, Error> {
        let refused = |message: String| Err(Problem::new(Reason::AdoptionRefused, message).into());
        let holder = self.context.read("holder", reach.backend.adoption()?.owner_of(id)).await?;
        match holder {
            VmOwner::NoSuchVm => {
                return refused(format!(
                    "Provider {} has no VM {id}; mend adopt.id",
                    self.context.wakers.provider_name
                ));
            }
            VmOwner::Machine(other) if !other.is_namesake_of(&self.identity) => {
                return refused(format!(
                    "the VM {id} belongs to {}/{}; delete that with deletionPolicy Retain first",
                    other.namespace, other.name
                ));
            }
            VmOwner::Machine(earlier) if earlier != self.identity => {
                let message = format!(
                    "the VM {id} was made for an earlier object of this name, and is taken back with {}={}",
                    annotation::MACHINE_ID,
                    earlier.id
                );
                self.earlier_id = Some(earlier.id);
                return Ok(Some(Outcome::Waiting(
                    Problem::new(Reason::Pending, message),
                    banlieue_runtime::Next::OnChange,
                )));
            }
            VmOwner::Machine(_) | VmOwner::Nobody => {}
        }
        let intent =
            self.context.read("choose", reach.backend.choose_intent(&self.subject(reach))).await?;
        self.patch(json!({"metadata": {"annotations": {annotation::INTENT: intent}}})).await?;
        self.context
            .change(
                "adopt",
                &self.identity,
                reach.backend.adoption()?.adopt(&self.subject(reach), id),
            )
            .await?;
        let note = format!(
            "the VM {id} was taken over as it is; no user data or static address is delivered to it"
        );
        self.context.role.events.normal(&self.machine, "Adopted", &note).await;
        Ok(None)
    }
}
