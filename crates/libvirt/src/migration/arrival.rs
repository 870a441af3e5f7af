//! Decides which copy counts once both hosts have the domain, and removes the other.

use banlieue_provider::{MigrationProgress, bail, unless_gone};

use super::{Target, Transfer, nvram};
use crate::domain::Definition;
use crate::domain::{MigrationRecord, Outcome};
use crate::observe::state;
use crate::rpc::Domain;
use crate::shared::shares_tpm_state;
use crate::{Result, destroy};

impl Transfer<'_> {
    pub(super) async fn finish(
        &mut self,
        record: &MigrationRecord,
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

        let outcome = outcome_of(record, at_source, self.is_to_be_suspended());
        if record.outcome != Some(outcome) {
            self.write_record(Some(MigrationRecord { outcome: Some(outcome), ..record.clone() }))
                .await?;
        }
        if outcome == Outcome::Diverged {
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

        let (here, own) = (&self.source.rpc, &self.own);
        let arrived_xml = there.domain_xml(copy).await?;
        let mut arrived = Definition::parse(&arrived_xml)?;
        for drive in &mut arrived.drives {
            drive.find_files(there).await?;
        }
        let shared = super::sharing::of_arrived(self, &arrived);
        let original = own.stored.nvram.as_deref();
        let copies_nvram = original.is_none_or(|path| !shared.contains(path));
        if at_target == state::PAUSED && copies_nvram {
            nvram::copy_to_paused((here, original), there, copy).await?;
        }
        if record.was_off && matches!(at_target, state::PAUSED | state::SHUT_OFF) {
            if at_target == state::PAUSED {
                there.force_off(copy).await?;
            }
            if copies_nvram {
                nvram::copy_to_stopped((here, original), there, &arrived_xml).await?;
            }
        }
        if record.autostarts {
            there.set_autostart(copy, true).await?;
        }
        let shares_tpm =
            own.stored.tpm && shares_tpm_state(here, there, &self.probe_name()).await?;
        own.withdraw_definition().await?;
        destroy::migrated(own, &shared, shares_tpm).await?;
        Ok(MigrationProgress::Arrived)
    }
}

/// The source may go only if nothing shows that it has run since it was copied.
fn outcome_of(record: &MigrationRecord, at_source: (i32, i32), is_suspended: bool) -> Outcome {
    match (record.outcome, at_source) {
        (Some(Outcome::Diverged), _) => Outcome::Diverged,
        (Some(Outcome::Arrived), (state::SHUT_OFF, _))
        | (
            _,
            (state::SHUT_OFF, state::MIGRATED | state::FORGOTTEN)
            | (state::PAUSED, state::MIGRATING),
        ) => Outcome::Arrived,
        (_, (state::PAUSED, _)) if record.was_off || is_suspended => Outcome::Arrived,
        _ => Outcome::Diverged,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_that_has_run_again_is_never_given_up() {
        let after = |outcome, at_source| {
            outcome_of(
                &MigrationRecord { id: "m".into(), was_off: false, autostarts: false, outcome },
                at_source,
                false,
            )
        };
        let shut_down = (state::SHUT_OFF, 1);
        let migrated = (state::SHUT_OFF, state::MIGRATED);
        assert_eq!(after(None, migrated), Outcome::Arrived);
        assert_eq!(after(None, shut_down), Outcome::Diverged);
        assert_eq!(
            after(Some(Outcome::Arrived), (state::RUNNING, state::BOOTED)),
            Outcome::Diverged
        );
        assert_eq!(
            after(Some(Outcome::Diverged), (state::SHUT_OFF, state::FORGOTTEN)),
            Outcome::Diverged
        );
    }
}
