//! Runs random histories, and prints a short one for each promise that is broken.

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use banlieue_sim::scenario::{history, run, shrink};
use clap::Parser;

/// Runs the controller and the provider through random histories with faults.
#[derive(Parser)]
struct Arguments {
    /// The seed of the first history. The others count up from it
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Go on until this many faults have been injected. 0 runs one history
    #[arg(long, default_value_t = 0)]
    faults: u64,
    /// Stop after this many histories have failed
    #[arg(long, default_value_t = 1)]
    failures: u64,
    /// Print a failed history as it is, which is much quicker than to shorten it
    #[arg(long)]
    no_shrink: bool,
    /// Print each write and each change to a hypervisor in a failed history
    #[arg(long)]
    trace: bool,
    /// How many histories run at once. By default, one for each processor
    #[arg(long)]
    threads: Option<usize>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let [histories, faults, failures] = [0; 3].map(AtomicU64::new);
    let started = Instant::now();
    let work = || {
        while faults.load(Relaxed) <= arguments.faults
            && failures.load(Relaxed) < arguments.failures
        {
            let seed = arguments.seed + histories.fetch_add(1, Relaxed);
            let outcome = run(seed, &history(seed), false);
            faults.fetch_add(outcome.faults, Relaxed);
            if let Some(violation) = outcome.violation {
                failures.fetch_add(1, Relaxed);
                report(seed, &violation, &arguments);
            }
            if arguments.faults == 0 {
                break;
            }
        }
    };
    let processors = || std::thread::available_parallelism().map_or(1, usize::from);
    let threads =
        if arguments.faults == 0 { 1 } else { arguments.threads.unwrap_or_else(processors) };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let [histories, faults, failures] = [histories, faults, failures].map(AtomicU64::into_inner);
    println!(
        "{histories} histories, {faults} faults, {failures} failed, in {:.0?}",
        started.elapsed()
    );
    ExitCode::from(u8::from(failures > 0))
}

fn report(seed: u64, violation: &str, arguments: &Arguments) {
    println!("seed {seed} fails: {violation}");
    let steps =
        if arguments.no_shrink { history(seed) } else { shrink(seed, history(seed), violation) };
    if arguments.trace {
        run(seed, &steps, true);
    }
    if !arguments.no_shrink {
        let lines = steps.iter().map(|step| format!("\n  {step}"));
        println!("seed {seed} fails with only these steps:{}", String::from_iter(lines));
    }
}
