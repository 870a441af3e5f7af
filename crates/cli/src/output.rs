//! Text for people, wrapped and coloured only on a terminal, and YAML or JSON for programs.

use std::io::Write;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};
use terminal_size::{Width, terminal_size_of};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Yaml,
    Json,
}

#[derive(clap::Args)]
pub struct Output {
    /// Print machine-readable output
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

impl Output {
    pub fn is_for_programs(&self) -> bool {
        self.output.is_some()
    }

    pub fn print(&self, report: &impl Serialize, for_people: impl FnOnce(&mut Page)) -> Result<()> {
        match self.output {
            Some(Format::Yaml) => write(&serde_saphyr::to_string(report)?),
            Some(Format::Json) => write(&(serde_json::to_string_pretty(report)? + "\n")),
            None => Page::show(for_people),
        }
        Ok(())
    }

    /// As kubectl reads them.
    pub fn print_manifests(&self, objects: &[Value]) -> Result<()> {
        if let Some(Format::Json) = self.output {
            return self
                .print(&json!({"apiVersion": "v1", "kind": "List", "items": objects}), |_| ());
        }
        let documents: Vec<_> =
            objects.iter().map(serde_saphyr::to_string).collect::<Result<_, _>>()?;
        write(&documents.join("---\n"));
        Ok(())
    }

    /// A manifest that takes effect only once a person has removed the comment signs. JSON has no
    /// comments, so it is left out there.
    pub fn print_commented_out(&self, remark: &str, object: &Value) -> Result<()> {
        if !matches!(self.output, Some(Format::Json)) {
            write(&commented_out(remark, &serde_saphyr::to_string(object)?));
        }
        Ok(())
    }
}

/// The text comes from a backend, so whatever any YAML parser takes for a line break begins a comment.
fn commented_out(remark: &str, yaml: &str) -> String {
    let is_break = |it: char| it.is_control() || ['\u{2028}', '\u{2029}'].contains(&it);
    let head = format!("# ---\n# # {}\n", remark.replace(is_break, " "));
    yaml.split_terminator(is_break).fold(head, |text, line| text + "# " + line + "\n")
}

/// It is not an error if the reader has closed the pipe, as `head` does.
fn write(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

#[derive(Clone, Copy)]
pub enum Tone {
    Plain,
    Good,
    Notable,
    Bad,
}

impl Tone {
    pub fn style(self) -> Style {
        match self {
            Self::Plain => Style::new(),
            Self::Good => AnsiColor::Green.on_default(),
            Self::Notable => AnsiColor::Yellow.on_default(),
            Self::Bad => AnsiColor::Red.on_default().bold(),
        }
    }
}

pub struct Page {
    width: Option<usize>,
    text: String,
}

impl Page {
    fn on(stream: impl std::os::fd::AsFd) -> Self {
        Self {
            width: terminal_size_of(stream).map(|(Width(columns), _)| columns.into()),
            text: String::new(),
        }
    }

    pub fn show(fill: impl FnOnce(&mut Self)) {
        let mut page = Self::on(std::io::stdout());
        fill(&mut page);
        let _ = anstream::stdout().write_all(page.text.as_bytes());
    }

    /// One line on standard error.
    pub fn remark(tone: Tone, label: &str, text: &str) {
        let mut page = Self::on(std::io::stderr());
        page.line("", tone, label, text);
        let _ = anstream::stderr().write_all(page.text.as_bytes());
    }

    pub fn line(&mut self, indent: &str, tone: Tone, label: &str, text: &str) {
        self.hanging([indent, &format!("{indent}  ")], tone, label, text);
    }

    /// `margins` are those of the first line and of the others.
    pub fn hanging(&mut self, margins: [&str; 2], tone: Tone, label: &str, text: &str) {
        // Names and messages come from backends and files, and must not inject terminal escape sequences.
        let [label, text] = [label, text].map(|text| text.replace(char::is_control, " "));
        let style = tone.style();
        let gap = if label.is_empty() || text.is_empty() { "" } else { " " };
        let options = textwrap::Options::new(self.width.unwrap_or(1 << 30))
            .word_splitter(textwrap::WordSplitter::NoHyphenation)
            .break_words(false)
            .initial_indent(margins[0])
            .subsequent_indent(margins[1]);
        self.text += &textwrap::fill(&format!("{style}{label}{style:#}{gap}{text}"), options);
        self.text.push('\n');
    }

    pub fn gap(&mut self) {
        if !self.text.is_empty() {
            self.text.push('\n');
        }
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_file_name_ends_a_comment() {
        let text = super::commented_out("a\nkind: b", "ref: c\rkind: d\u{2028}kind: e\n");
        assert_eq!(text, "# ---\n# # a kind: b\n# ref: c\n# kind: d\n# kind: e\n");
    }
}
