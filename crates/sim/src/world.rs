//! The simulated clock, and all state that is not a role's own.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::env::{self, Sources};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::task::LocalSet;
use tokio::time::Instant;
use tracing::dispatcher::{Dispatch, with_default};
use uuid::Uuid;

use crate::faults::Faults;
use crate::hypervisor::{Bucket, Link, Sites};
use crate::kubernetes::ApiServer;
use crate::process::Life;
use crate::scenario::Auditor;
use crate::watchdog::Watchdog;

/// Every simulation begins at the start of 2030.
const EPOCH: SignedDuration = SignedDuration::from_secs(1_893_456_000);

pub(crate) type Shared = Arc<Mutex<World>>;

#[derive(Default)]
pub(crate) struct World {
    pub clusters: Vec<ApiServer>,
    pub sites: Sites,
    pub bucket: Arc<Bucket>,
    pub links: BTreeMap<String, Link>,
    /// The running processes, by cluster and name.
    pub lives: BTreeMap<(usize, String), Arc<Life>>,
    pub faults: Faults,
    pub auditor: Option<Auditor>,
    /// The first thing that must never happen, if one has.
    pub violation: Option<String>,
    pub is_verbose: bool,
    /// A hash of all that has happened, which tells whether two runs were the same.
    pub fingerprint: DefaultHasher,
}

thread_local! {
    /// A backend is opened through a function with no state, which finds its world here.
    static CURRENT: RefCell<Shared> = RefCell::default();
    static STARTED: Cell<Option<Instant>> = const { Cell::new(None) };
}

pub(crate) fn current() -> Shared {
    CURRENT.with_borrow(Arc::clone)
}

pub(crate) fn elapsed() -> Duration {
    STARTED.get().map(|started| started.elapsed()).unwrap_or_default()
}

impl World {
    pub fn log(&mut self, line: std::fmt::Arguments<'_>) {
        let line = format!("{:9.3} {line}", elapsed().as_secs_f64());
        line.hash(&mut self.fingerprint);
        if self.is_verbose {
            println!("{line}");
        }
    }

    pub fn fail(&mut self, violation: String) {
        if self.violation.is_none() {
            self.log(format_args!("VIOLATION {violation}"));
            self.violation = Some(violation);
        }
    }
}

/// Time passes only inside its methods. A thread can run one simulation at a time.
#[derive(Clone)]
pub struct Simulation {
    pub(crate) world: Shared,
    executor: Rc<Executor>,
}

struct Executor {
    /// The roles run here, as they do on the main thread of a process.
    local: LocalSet,
    runtime: Runtime,
    watchdog: Dispatch,
}

impl Drop for Executor {
    /// A role starts a task as it ends, so it has to end inside the runtime.
    fn drop(&mut self) {
        let _context = self.runtime.enter();
        self.local = LocalSet::new();
    }
}

impl Simulation {
    pub fn new(seed: u64) -> std::io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build()?;
        fastrand::seed(seed);
        STARTED.set(Some(runtime.block_on(async { Instant::now() })));
        env::replace(Sources {
            now: || Timestamp::UNIX_EPOCH + EPOCH + elapsed(),
            random: || Uuid::from_u128(fastrand::u128(..)),
        });
        CURRENT.set(Shared::default());
        let executor = Executor { local: LocalSet::new(), runtime, watchdog: Watchdog.into() };
        Ok(Self { world: current(), executor: Rc::new(executor) })
    }

    /// The simulated time since the start.
    pub fn elapsed(&self) -> Duration {
        self.with(|_| elapsed())
    }

    pub fn advance(&self, time: Duration) {
        self.block_on(async { tokio::time::sleep(time).await });
    }

    /// Gives whether `holds` came true in time.
    pub fn run_until(&self, timeout: Duration, mut holds: impl FnMut() -> bool) -> bool {
        const STEP: Duration = Duration::from_millis(50);
        (0..=timeout.div_duration_f64(STEP) as u64).any(|_| {
            holds() || {
                self.advance(STEP);
                false
            }
        })
    }

    /// Prints each request and each change to a hypervisor from now on.
    /// From now on, so many of a hundred changes are lost, or crash their caller.
    pub fn inject_faults(&self, percent: u8) {
        self.world.lock().faults.percent = percent;
    }

    pub fn be_verbose(&self) {
        self.world.lock().is_verbose = true;
    }

    pub(crate) fn fingerprint(&self) -> u64 {
        self.world.lock().fingerprint.finish()
    }

    pub(crate) fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        let Executor { local, runtime, watchdog } = &*self.executor;
        with_default(watchdog, || local.block_on(runtime, work))
    }

    /// Runs `work` on the world, where it can read the simulated clock and start tasks.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut World) -> T) -> T {
        let _contexts = (self.executor.runtime.enter(), self.executor.local.enter());
        work(&mut self.world.lock())
    }
}
