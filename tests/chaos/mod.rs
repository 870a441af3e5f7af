//! The fault campaign. `make test` runs a short one, and `make chaos` the whole.

mod operations;
pub mod storm;
pub mod sweep;

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use banlieue_lab::proxy::Proxy;
use banlieue_lab::replica::Replica;
use banlieue_lab::roles::Launch;
use banlieue_lab::state;

use crate::conformance::SeenVm;
use crate::conformance::images::Importer;
use crate::conformance::migrations::TwoDomains;
use crate::environment::new_installation;
use crate::rig::Rig;

/// A backend joins by implementing this and calling `chaos_suite!`.
pub trait ChaosTarget: TwoDomains<Hypervisor: Importer> {
    /// Gives each Provider's name, and the proxy before its backend.
    fn stop_providers(&mut self) -> Vec<(&'static str, Proxy)>;

    /// The VMs of both failure domains.
    fn inventory(&self) -> Result<Vec<SeenVm>> {
        crate::conformance::Hypervisor::vms(&self.rig().hypervisor)
    }

    /// A simulator only ends its logins.
    fn restart_backend(&self) -> Result<()>;

    /// With its disks.
    fn destroy_foreign_vm(&self, vm: &SeenVm) -> Result<()>;

    /// Where disks have content: writes to that of the stopped VM `db`, and reads it back.
    fn stamp_disk(&self) -> Result<()> {
        Ok(())
    }

    fn check_stamp(&self) -> Result<()> {
        Ok(())
    }
}

macro_rules! chaos_suite {
    ($target:ty) => {
        #[test]
        fn a_short_campaign_loses_nothing() -> anyhow::Result<()> {
            use crate::chaos::{Campaign, storm, sweep};
            let mut campaign = Campaign::<$target>::start("faults", false)?;
            sweep::run(&mut campaign, &sweep::SCENARIOS)?;
            storm::run(&mut campaign, 2)
        }

        chaos_suite!(@long $target, life change migrate snapshot attach import);

        #[test]
        #[ignore = "make chaos runs this"]
        fn long_storm() -> anyhow::Result<()> {
            crate::chaos::storm::run(&mut crate::chaos::Campaign::<$target>::start("storm", true)?, 20)
        }
    };
    (@long $target:ty, $($scenario:ident)+) => {
        mod long_sweep {$(
            #[test]
            #[ignore = "make chaos runs this"]
            fn $scenario() -> anyhow::Result<()> {
                use super::*;
                let name = stringify!($scenario);
                crate::chaos::sweep::run(&mut crate::chaos::Campaign::<$target>::start(name, true)?, &[name])
            }
        )+}
    };
}

/// A role into which faults are injected.
struct RoleUnderTest {
    name: &'static str,
    launch: Launch,
    replica: Replica,
    kubernetes: Proxy,
    backend: Option<Proxy>,
}

impl RoleUnderTest {
    fn start(name: &'static str, launch: Launch, backend: Option<Proxy>) -> Result<Self> {
        let kubernetes = Proxy::kubernetes(&launch.kubeconfig)?;
        let replica = Self::replica(&launch, 0)?;
        Ok(Self { name, launch, replica, kubernetes, backend })
    }

    /// Under its old identity, a restarted replica need not wait for its own Lease to end.
    fn replica(launch: &Launch, identity: u64) -> Result<Replica> {
        Replica::start(launch.with(&format!("--leader-election-identity={identity}")))
    }
}

pub struct Campaign<A: ChaosTarget> {
    /// The controller comes first.
    roles: Vec<RoleUnderTest>,
    /// No VM's operation goes through it, so it is only killed.
    operator: Replica,
    target: A,
    is_long: bool,
    seed: u64,
    rng: fastrand::Rng,
    journal: File,
}

impl<A: ChaosTarget> Campaign<A> {
    pub fn start(name: &str, is_long: bool) -> Result<Self> {
        let mut installation = new_installation()?;
        (installation.controller, installation.operator) = (None, None);
        let flags = "--no-leader-elect --provider-image=localhost/banlieue:default";
        let operator = Replica::start(installation.launch_of_role("operator")?.with(flags))?;
        let controller =
            RoleUnderTest::start("controller", installation.launch_of_role("controller")?, None)?;
        let mut target = A::prepare_in(Arc::new(installation), name)?;
        let mut roles = vec![controller];
        for (provider, backend) in target.stop_providers() {
            let launch =
                target.rig().installation.launch_of_provider(&target.rig().name, provider)?;
            roles.push(RoleUnderTest::start(provider, launch, Some(backend))?);
        }
        let seed = std::env::var("SEED")
            .ok()
            .filter(|seed| !seed.is_empty())
            .map_or(Ok(1), |seed| seed.parse())?;
        let journal = File::create(state(format!("logs/journal-{}.log", target.rig().name))?)?;
        let rng = fastrand::Rng::with_seed(seed);
        Ok(Self { roles, operator, target, is_long, seed, rng, journal })
    }

    fn rig(&self) -> &Rig<A::Hypervisor> {
        self.target.rig()
    }

    fn note(&self, line: impl std::fmt::Display) -> Result<()> {
        Ok((&self.journal).write_all(format!("{line}\n").as_bytes())?)
    }

    fn writes(&self) -> usize {
        let proxies =
            self.roles.iter().flat_map(|role| role.backend.iter().chain([&role.kubernetes]));
        proxies.map(|proxy| proxy.counts().changes).sum()
    }

    /// A report of capacity may follow the last change by a while, so the quiet may begin late.
    fn check_quiet(&self) -> Result<()> {
        let replicas = self.roles.iter().map(|role| &role.replica).chain([&self.operator]);
        let panics: Vec<_> = replicas.flat_map(Replica::panics).collect();
        ensure!(panics.is_empty(), "{panics:?}");
        let span = Duration::from_secs(if self.is_long { 60 } else { 3 });
        let start = Instant::now();
        let mut last_write = (Instant::now(), self.writes());
        while start.elapsed() < span + Duration::from_secs(120) {
            self.roles[1].backend.iter().try_for_each(|proxy| proxy.await_polls(1))?;
            match self.writes() {
                now if now != last_write.1 => last_write = (Instant::now(), now),
                _ if last_write.0.elapsed() >= span => return Ok(()),
                _ => {}
            }
        }
        bail!("the roles never stop writing")
    }
}
