//! `banlieue validate`: what the API server and the controller would say, with no cluster.

pub mod kinds;
mod references;
mod schema;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use self::kinds::Kinds;
use crate::manifest::{Finding, Manifest, Severity, Sources};
use crate::output::{Output, Page, Tone, counted};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    sources: Sources,
    /// Fail on warnings too, such as a reference to an object that is in none of the files
    #[arg(long)]
    strict: bool,
    /// The namespace of objects that name none
    #[arg(short, long, value_name = "NAME", default_value = "default")]
    namespace: String,
    #[command(flatten)]
    output: Output,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let (manifests, mut findings) = self.sources.read()?;
        let kinds = Kinds::new();
        findings.extend(check(&kinds, &manifests, &self.namespace));
        findings.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
        let checked = manifests.iter().filter(|manifest| kinds.of(manifest).is_some()).count();
        let errors = findings.iter().filter(|finding| finding.severity == Severity::Error).count();
        let warnings = findings.len() - errors;
        let others = manifests.len() - checked;
        let fails = errors > 0 || (self.strict && warnings > 0);
        self.output.print(
            &json!({"checked": checked, "skipped": others, "findings": findings}),
            |page| {
                findings.iter().for_each(|finding| show(page, finding));
                let skipped = if others > 0 {
                    format!(", {others} of other kinds skipped")
                } else {
                    String::new()
                };
                let summary = format!("{} checked{skipped}:", counted(checked, "object"));
                let verdict =
                    format!("{}, {}", counted(errors, "error"), counted(warnings, "warning"));
                page.gap();
                page.line("", if fails { Tone::Bad } else { Tone::Good }, &summary, &verdict);
            },
        )?;
        Ok(ExitCode::from(u8::from(fails)))
    }
}

fn check(kinds: &Kinds, manifests: &[Manifest], namespace: &str) -> Vec<Finding> {
    let mut findings: Vec<_> =
        manifests.iter().flat_map(|manifest| kinds.check(manifest)).collect();
    findings.extend(references::check(kinds, manifests, namespace));
    findings
}

pub fn show(page: &mut Page, Finding { severity, file, line, object, field, message }: &Finding) {
    let (tone, word) = match severity {
        Severity::Error => (Tone::Bad, "error"),
        Severity::Warning => (Tone::Notable, "warning"),
    };
    let parts: Vec<_> =
        [object, field, message].into_iter().filter(|part| !part.is_empty()).cloned().collect();
    page.line("", tone, &format!("{file}:{line}: {word}:"), &parts.join(": "));
}
