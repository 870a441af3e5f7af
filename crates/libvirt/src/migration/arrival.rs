//! Decides which copy counts once both hosts have the domain, and removes the other.

use banlieue_provider::{MigrationProgress, bail, unless_gone};

use super::{Move, Target, nvram};
use crate::domain::{Departure, Verdict};
use crate::observe::state;
use crate::rpc::Domain;
use crate::{Result, destroy};

impl Move<'_> {
    pub(super) async fn settle(
        &mut self,
        departure: &Departure,
        at_source: (i32, i32),
        target: &Target<'_>,
        copy: &Domain,
    ) -> Result<MigrationProgress> {
        let there = &target.session.rpc;
        let at_target = there.domain_state(copy).await?.0;
        if !there.is_persistent(copy).await? {
            if at_target != state::PAUSED || at_source.0 == state::SHUT_OFF {
                bail!(
                    Busy,
                    "the target host has a copy that is not whole; if it stays, destroy it there"
                );
            }
            unless_gone(there.force_off(copy).await)?;
            return Ok(MigrationProgress::running("clearing away a copy that did not arrive"));
        }

        let verdict = judge(departure, at_source, self.is_to_be_suspended());
        if departure.verdict != Some(verdict) {
            self.set_departure(Some(Departure { verdict: Some(verdict), ..departure.clone() }))
                .await?;
        }
        if verdict == Verdict::Diverged {
            // The one that has been running all along goes on.
            match (at_source, at_target) {
                ((state::RUNNING, state::BOOTED), state::RUNNING) => {
                    self.source.rpc.suspend(&self.own.domain).await?
                }
                ((state::RUNNING, _), state::RUNNING) => there.suspend(copy).await?,
                _ => {}
            }
            bail!(
                Busy,
                "both hosts have the domain, and both copies may have run, so neither is removed; stop and undefine the one to drop"
            );
        }

        if at_target == state::PAUSED {
            nvram::copy_to_paused(&self.source.rpc, there, copy).await?;
        }
        if departure.was_off && matches!(at_target, state::PAUSED | state::SHUT_OFF) {
            if at_target == state::PAUSED {
                there.force_off(copy).await?;
            }
            nvram::copy_to_stopped(&self.source.rpc, there, &self.own.stored_xml).await?;
        }
        if departure.autostarts {
            there.set_autostart(copy, true).await?;
        }
        destroy::departed(&self.source, self.subject, &self.own).await?;
        Ok(MigrationProgress::Arrived)
    }
}

/// The source may go only if nothing shows that it has run since it was copied.
fn judge(departure: &Departure, at_source: (i32, i32), is_suspended: bool) -> Verdict {
    match (departure.verdict, at_source) {
        (Some(Verdict::Diverged), _) => Verdict::Diverged,
        (Some(Verdict::Arrived), (state::SHUT_OFF, _))
        | (
            _,
            (state::SHUT_OFF, state::MIGRATED | state::FORGOTTEN)
            | (state::PAUSED, state::MIGRATING),
        ) => Verdict::Arrived,
        (_, (state::PAUSED, _)) if departure.was_off || is_suspended => Verdict::Arrived,
        _ => Verdict::Diverged,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_that_has_run_again_is_never_given_up() {
        let after = |verdict, at_source| {
            judge(
                &Departure { id: "m".into(), was_off: false, autostarts: false, verdict },
                at_source,
                false,
            )
        };
        let (shut_down, migrated) = ((state::SHUT_OFF, 1), (state::SHUT_OFF, state::MIGRATED));
        assert_eq!(after(None, migrated), Verdict::Arrived);
        assert_eq!(after(None, shut_down), Verdict::Diverged);
        assert_eq!(
            after(Some(Verdict::Arrived), (state::RUNNING, state::BOOTED)),
            Verdict::Diverged
        );
        assert_eq!(
            after(Some(Verdict::Diverged), (state::SHUT_OFF, state::FORGOTTEN)),
            Verdict::Diverged
        );
    }
}
