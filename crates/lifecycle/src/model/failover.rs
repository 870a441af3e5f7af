//! The steps by which a VM leaves a fenced host for another that shares its storage.
//!
//! A host that *holds* such a VM keeps a copy of its definition on that storage. The target saves a
//! copy of its own, and defines the VM. Deleting the source's copy then commits the failover, and only
//! after that is the VM started. So the storage alone tells how far an interrupted failover has come.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailoverOrder {
    Restart,
    /// Finishes a failover that is committed, and takes back one that is not.
    Cancel,
    /// The same, for an ordinary migration whose source has died.
    EndMigration,
    /// The source runs the VM, and so keeps it.
    Undo,
}

#[derive(Debug, PartialEq)]
pub enum FailoverStep<'a> {
    /// Defines the VM from this Provider's copy, and commits. Unless that is one of the two ends, it must be
    /// proven to be fenced first, since the VM may run there.
    Define {
        holder: &'a str,
    },
    Commit,
    /// Removes the target's definition and its copy, and none of the VM's other files.
    Discard,
    Refuse(String),
}

impl FailoverOrder {
    /// `runs_on_target` is `None` if the target lacks the VM. `holders` are the Providers that have saved a copy.
    pub fn next_step<'a>(
        self,
        runs_on_target: Option<bool>,
        holders: &[&'a str],
        [source, target]: [&'a str; 2],
    ) -> FailoverStep<'a> {
        use FailoverStep::{Commit, Define, Discard, Refuse};
        let is_committed = holders.contains(&target) && !holders.contains(&source);
        let others = Vec::from_iter(holders.iter().copied().filter(|holder| *holder != target));
        match (self, runs_on_target, &others[..]) {
            (Self::Undo, Some(false), _) => Discard,
            (Self::Undo, ..) => Refuse("its own host answers, and has the VM".into()),
            (_, Some(true), _) | (Self::EndMigration, Some(_), _) => Commit,
            (_, Some(false), _) if is_committed => Commit,
            (Self::EndMigration, None, _) => Refuse("its host was fenced meanwhile".into()),
            (Self::Cancel, Some(false), _) if holders.contains(&source) => Discard,
            (Self::Cancel, ..) => Refuse("it was cancelled".into()),
            (Self::Restart, ..) if holders.contains(&source) => Define { holder: source },
            (Self::Restart, _, [holder]) => Define { holder },
            (Self::Restart, _, []) if is_committed => Define { holder: target },
            (Self::Restart, _, []) => Refuse(
                "the shared storage has no definition of the VM, because it was not ready to fail over, or its disks were being changed".into(),
            ),
            (Self::Restart, ..) => Refuse(format!("the VM may be on any of {}", holders.join(", "))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::FailoverOrder::{Cancel, Restart, Undo};
    use super::FailoverStep::{Commit, Define, Discard, Refuse};

    #[test]
    fn a_definition_on_the_target_counts_only_once_the_sources_copy_is_gone() {
        let ends = ["a", "b"];
        assert_eq!(Restart.next_step(Some(false), &["a", "b"], ends), Define { holder: "a" });
        assert_eq!(Cancel.next_step(Some(false), &["a", "b"], ends), Discard);
        for order in [Restart, Cancel] {
            assert_eq!(order.next_step(Some(false), &["b"], ends), Commit);
            assert!(matches!(order.next_step(Some(false), &[], ends), Refuse(_)));
        }
        assert!(matches!(Undo.next_step(Some(true), &["b"], ends), Refuse(_)));
    }
}
