//! Answers the question that vCenter asks when we eject a CD that the guest has locked. Until it is
//! answered, the task hangs and the VM can be neither changed nor stopped.

use std::convert::Infallible;
use std::time::Duration;

use crate::Result;
use crate::devices::{DEVICES, Devices};
use crate::own_vm::OwnVm;
use crate::soap::Object;

pub const QUESTION: &str = "runtime.question";
const LOCKED: &str = "msg.cdromdisconnect.locked";
const POLL: Duration = Duration::from_secs(1);

/// The question's id, and the key of the answer that ejects the CD all the same.
pub fn about_our_cd(vm: &Object) -> Option<(&str, &str)> {
    let question = vm.get(QUESTION).filter(|_| Devices::of(vm).installer().is_some())?;
    question.all("message").find(|message| message.text_at("id") == LOCKED)?;
    let mut choices = question.at("choice")?.all("choiceInfo");
    let yes = choices.find(|it| ["button.yes", "Yes"].contains(&it.text_at("label")))?;
    Some((question.text_at("id"), yes.text_at("key")))
}

/// Returns whether it was open.
pub async fn answer(own: OwnVm<'_>, vm: &Object) -> Result<bool> {
    let Some((question, choice)) = about_our_cd(vm) else { return Ok(false) };
    own.vcenter.soap.answer(own.this, question, choice).await.map(|()| true)
}

/// Answers whenever it comes up. It ends only with an error.
pub async fn keep_answering(own: OwnVm<'_>) -> Result<Infallible> {
    loop {
        tokio::time::sleep(POLL).await;
        answer(own, &own.vcenter.soap.read(own.this, &[QUESTION, DEVICES]).await?).await?;
    }
}
