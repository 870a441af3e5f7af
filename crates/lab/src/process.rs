//! Running programs.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::{Condvar, Mutex};

use crate::{state, wait_timeout};

/// For a Go program that mostly ends before it needs a collection. It saves kubectl a fifth of its time.
pub const SHORT_GO_RUN: [(&str, &str); 3] =
    [("GOGC", "off"), ("GOMEMLIMIT", "512MiB"), ("GOMAXPROCS", "1")];

/// Runs a command to its end, and returns what it printed.
pub fn run(command: &mut Command) -> Result<String> {
    feed(command, b"")
}

pub fn feed(command: &mut Command, input: &[u8]) -> Result<String> {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().with_context(|| format!("cannot start {command:?}"))?;
    let stdin = child.stdin.take();
    let output = thread::scope(|scope| {
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
        child.wait_with_output()
    })?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

pub fn shell(script: &str) -> Result<String> {
    run(Command::new("bash").args(["-euo", "pipefail", "-c", script]))
}

/// Asks until the answer is `Ok`. Only for what has no event to wait on, such as a server's start.
pub fn poll<T>(mut ask: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + wait_timeout();
    let mut pause = Duration::from_millis(50);
    loop {
        match ask() {
            Err(_) if Instant::now() < deadline => thread::sleep(pause),
            answer => return answer,
        }
        // Most questions start a program, so a long wait asks less often.
        pause = (pause * 3 / 2).min(Duration::from_millis(800));
    }
}

/// What a daemon has printed, and whether it has stopped printing.
type Transcript = Arc<(Mutex<(Vec<String>, bool)>, Condvar)>;

/// A program that runs until it is dropped. What it prints is kept in a log.
pub struct Daemon {
    child: Child,
    log: PathBuf,
    transcript: Transcript,
}

impl Daemon {
    pub fn start(name: &str, command: &mut Command) -> Result<Self> {
        let log = state(format!("logs/{name}.log"))?;
        let mut file = File::options().create(true).append(true).open(&log)?;
        let (reader, writer) = std::io::pipe()?;
        let child =
            command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn();
        // The command keeps its ends of the pipe until it is given others.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let child = child.with_context(|| format!("cannot start {command:?}"))?;

        let transcript = Transcript::default();
        let shared = transcript.clone();
        thread::spawn(move || {
            for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line).into_owned();
                let _ = file.write_all(format!("{line}\n").as_bytes());
                shared.0.lock().0.push(line);
                shared.1.notify_all();
            }
            shared.0.lock().1 = true;
            shared.1.notify_all();
        });
        Ok(Self { child, log, transcript })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn has_ended(&self) -> bool {
        self.transcript.0.lock().1
    }

    pub fn await_end(&self) {
        self.transcript.1.wait_while(&mut self.transcript.0.lock(), |(_, has_ended)| !*has_ended);
    }

    pub fn lines(&self) -> Vec<String> {
        self.transcript.0.lock().0.clone()
    }

    /// Waits for a line that `wanted` accepts, from line number `from` on.
    pub fn await_line(&self, from: usize, wanted: impl Fn(&str) -> bool) -> Result<String> {
        let deadline = Instant::now() + wait_timeout();
        let mut transcript = self.transcript.0.lock();
        loop {
            if let Some(line) = transcript.0.iter().skip(from).find(|line| wanted(line)) {
                return Ok(line.clone());
            }
            if transcript.1 || self.transcript.1.wait_until(&mut transcript, deadline).timed_out() {
                let tail = &transcript.0[transcript.0.len().saturating_sub(15)..];
                bail!(
                    "the line did not come in {}, which ends:\n{}",
                    self.log.display(),
                    tail.join("\n")
                );
            }
        }
    }

    /// Sends a line to a script, and waits for its "ok".
    pub fn command(&mut self, line: &str) -> Result<()> {
        self.ask(line, |answer| answer == "ok").map(drop)
    }

    /// Sends a line, and returns the first later one that `wanted` accepts.
    pub fn ask(&mut self, line: &str, wanted: impl Fn(&str) -> bool) -> Result<String> {
        let from = self.transcript.0.lock().0.len();
        writeln!(self.child.stdin.as_mut().context("no input")?, "{line}")?;
        self.await_line(from, wanted)
    }

    pub fn signal(&self, signal: &str) -> Result<()> {
        shell(&format!("kill -{signal} {}", self.pid())).map(drop)
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        Ok(self.child.wait()?)
    }

    /// One figure of `/proc/PID/status`, such as `VmRSS`, in KiB.
    pub fn memory(&self, field: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let line = status.lines().find(|line| line.starts_with(field)).context("no such field")?;
        Ok(line.split_whitespace().nth(1).context("no figure")?.parse()?)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
