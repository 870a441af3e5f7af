//! Picks storage by a CEL expression.

use std::thread;

use banlieue_api::identity::shorten;
use banlieue_api::provider::{StorageCapacity, figure};
use cel::{Context, Program, Value};

use crate::{BackendError, failure};

/// The parser and the interpreter recurse for each operator, with large frames.
const STACK_BYTES: usize = 128 << 20;
const MOST_OPERATORS: usize = 64;

/// What an expression can ask about one storage.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StorageFacts {
    pub name: String,
    pub kind: String,
    pub shared: bool,
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl StorageFacts {
    /// The space of all the storages that a class's disks may go to, if their size is known.
    pub fn capacity(class: &str, storages: &[Self]) -> Option<StorageCapacity> {
        let sum = |bytes: fn(&Self) -> u64| storages.iter().map(bytes).fold(0, u64::saturating_add);
        let mut names: Vec<_> = storages.iter().map(|storage| &*storage.name).collect();
        names.sort_unstable();
        let total = sum(|storage| storage.total_bytes);
        (total > 0).then(|| StorageCapacity {
            storage_class: class.into(),
            name: Some(shorten(&names.join(","), 253)),
            total_gib: figure(total >> 30),
            free_gib: figure(sum(|storage| storage.free_bytes) >> 30),
            made_gib: 0,
            shared: storages.iter().all(|storage| storage.shared),
        })
    }
}

pub struct StorageSelector<'a> {
    text: &'a str,
    program: Program,
}

impl<'a> StorageSelector<'a> {
    pub fn parse(text: &'a str) -> Result<Self, BackendError> {
        let symbols = text.bytes().filter(|byte| b"!-+*/%?.<>=([{".contains(byte)).count();
        if symbols + text.matches("in").count() > MOST_OPERATORS {
            return Err(invalid(text, "it is too long"));
        }
        let program = on_own_stack(|| Program::compile(text).map_err(|errors| errors.to_string()))
            .map_err(|cause| invalid(text, cause.lines().next().unwrap_or_default()))?;
        Ok(Self { text, program })
    }

    pub fn matches(&self, storage: &StorageFacts) -> Result<bool, BackendError> {
        on_own_stack(|| self.evaluate(storage)).map_err(|cause| invalid(self.text, &cause))
    }

    fn evaluate(&self, storage: &StorageFacts) -> Result<bool, String> {
        let mut context = Context::default();
        context.add_variable_from_value("name", storage.name.as_str());
        context.add_variable_from_value("type", storage.kind.as_str());
        context.add_variable_from_value("shared", storage.shared);
        context.add_variable_from_value("freeGiB", (storage.free_bytes >> 30) as i64);
        context.add_variable_from_value("totalGiB", (storage.total_bytes >> 30) as i64);
        match self.program.execute(&context).map_err(|error| error.to_string())? {
            Value::Bool(holds) => Ok(holds),
            _ => Err("it does not give true or false".into()),
        }
    }
}

/// This also contains the library's panics.
fn on_own_stack<T: Send>(work: impl FnOnce() -> Result<T, String> + Send) -> Result<T, String> {
    thread::scope(|scope| {
        let running = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        running.map_err(|error| error.to_string())?.join().map_err(|_| "it is not CEL")?
    })
}

fn invalid(text: &str, cause: &str) -> BackendError {
    failure!(
        Invalid,
        "the selector `{text}` cannot be used: {cause}; write CEL over name, type, shared, freeGiB and \
         totalGiB, such as type == 'rbd' && freeGiB > 100"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(text: &str) -> Result<bool, BackendError> {
        let name = "local-lvm".into();
        let kind = "lvmthin".into();
        let storage = StorageFacts { name, kind, free_bytes: 50 << 30, ..Default::default() };
        StorageSelector::parse(text)?.matches(&storage)
    }

    #[test]
    fn names_types_tiers_and_space_can_be_asked_for() {
        let cases = [
            (r#"name == "local-lvm""#, true),
            ("name.matches('^local.*') && !shared", true),
            ("type in ['rbd', 'nfs'] || freeGiB > 50", false),
            ("type == 'lvmthin' && freeGiB >= 50 && totalGiB == 0", true),
        ];
        for (text, expected) in cases {
            assert_eq!(matches(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn a_bad_expression_is_quoted_and_nothing_overflows() {
        let deep = [
            "(".repeat(500),
            "1+".repeat(500) + "1",
            "1+".repeat(64) + "1",
            "(".repeat(64) + "1" + &")".repeat(64),
            "[".repeat(64) + &"]".repeat(64),
            "1 in ".repeat(64) + "1",
        ];
        let plain =
            ["name ==", "nmae == 'a'", "name", "", "name matches '^a'", "'\\u", "1 / 0 > 1", "é"];
        for text in plain.into_iter().chain(deep.iter().map(String::as_str)) {
            assert!(matches(text).unwrap_err().message.contains(&format!("`{text}`")), "{text}");
        }
    }
}
