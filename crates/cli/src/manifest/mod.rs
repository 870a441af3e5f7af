//! Reads manifests from files, folders and standard input, as kubectl would.

mod parse;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::Value;

pub use self::parse::parse;

const SIZE_LIMIT_MIB: u64 = 8;
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

#[derive(clap::Args)]
pub struct Sources {
    /// A file, a folder, or - for standard input. May be repeated
    #[arg(short, long, value_name = "FILE", required = true)]
    filename: Vec<PathBuf>,
    /// Also read the folders within a folder
    #[arg(short = 'R', long)]
    recursive: bool,
}

/// One object, and where it was written.
pub struct Manifest {
    pub file: String,
    pub object: Value,
    lines: Lines,
    /// How many of the file's lines come before the one that `lines` calls the first.
    lines_before: u64,
}

/// Where a value starts, and those within it.
#[derive(Default)]
struct Lines {
    line: u64,
    /// By key, or by an index such as `[0]`.
    within: BTreeMap<String, Lines>,
}

impl Lines {
    /// `field` is a path such as `spec.disks[0].name`, whose keys may have dots of their own.
    fn of(&self, field: &str) -> u64 {
        let mut ends =
            std::iter::once(field.len()).chain(field.rmatch_indices(['.', '[']).map(|it| it.0));
        let below = ends.find_map(|end| {
            let rest = &field[end..];
            Some(self.within.get(&field[..end])?.of(rest.strip_prefix('.').unwrap_or(rest)))
        });
        below.unwrap_or(self.line)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub file: String,
    pub line: u64,
    /// As `KIND/NAME`. It and `field` are empty if the file cannot be read.
    pub object: String,
    pub field: String,
    pub message: String,
}

impl Finding {
    fn of_file(file: &str, line: u64, message: String) -> Self {
        Self {
            severity: Severity::Error,
            file: file.into(),
            line,
            object: String::new(),
            field: String::new(),
            message,
        }
    }
}

impl Manifest {
    /// A manifest that was generated, and is in no file.
    pub fn made(object: Value) -> Self {
        Self { file: String::new(), object, lines: Lines::default(), lines_before: 0 }
    }

    pub fn text(&self, pointer: &str) -> &str {
        self.object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn kind(&self) -> &str {
        self.text("/kind")
    }

    pub fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    /// A field that is not there gets the line of its nearest parent.
    pub fn line_of(&self, field: &str) -> u64 {
        self.lines.of(field).max(1) + self.lines_before
    }

    pub fn finding(&self, severity: Severity, field: &str, message: impl Into<String>) -> Finding {
        let object = [self.kind(), self.name()].join("/").trim_matches('/').into();
        Finding {
            severity,
            object,
            field: field.into(),
            ..Finding::of_file(&self.file, self.line_of(field), message.into())
        }
    }
}

pub fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let given = fields.iter().filter(|(_, value)| !value.is_null());
            Value::Object(given.map(|(key, value)| (key.clone(), without_nulls(value))).collect())
        }
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        other => other.clone(),
    }
}

pub fn field_within(parent: &str, key: &str) -> String {
    if parent.is_empty() { key.into() } else { format!("{parent}.{key}") }
}

impl Sources {
    /// A file that is not YAML gives a finding, and the others are still read.
    pub fn read(&self) -> Result<(Vec<Manifest>, Vec<Finding>)> {
        let mut files = Vec::new();
        let mut manifests = Vec::new();
        let mut findings = Vec::new();
        for path in &self.filename {
            let before = files.len();
            self.gather(path, &mut files)
                .with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(
                files.len() > before,
                "{} has no .yaml, .yml or .json file; add -R for its folders",
                path.display()
            );
        }
        for path in files {
            let bytes =
                read_limited(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let name =
                if path == Path::new("-") { "stdin".into() } else { path.display().to_string() };
            match parse(&name, &bytes) {
                Ok(read) => manifests.extend(read),
                Err(finding) => findings.push(finding),
            }
        }
        ensure!(!manifests.is_empty() || !findings.is_empty(), "there is no object in the input");
        Ok((manifests, findings))
    }

    fn gather(&self, path: &Path, files: &mut Vec<PathBuf>) -> std::io::Result<()> {
        if !path.is_dir() {
            files.push(path.into());
            return Ok(());
        }
        let mut entries = path.read_dir()?.collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_key(|entry| entry.file_name());
        for entry in entries {
            let path = entry.path();
            let is_folder = entry.file_type()?.is_dir();
            let is_manifest =
                path.extension().is_some_and(|end| EXTENSIONS.iter().any(|known| end == *known));
            if if is_folder { self.recursive } else { is_manifest } {
                self.gather(&path, files)?;
            }
        }
        Ok(())
    }
}

fn read_limited(path: &Path) -> Result<Vec<u8>> {
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let limit = SIZE_LIMIT_MIB << 20;
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is larger than {SIZE_LIMIT_MIB} MiB; split it");
    Ok(bytes)
}
