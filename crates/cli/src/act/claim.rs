//! `claim`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use banlieue_api::common::NameRef;
use banlieue_api::condition::ConditionType::Bound;
use banlieue_api::condition::clip;
use banlieue_api::pool::VirtualMachinePool;
use banlieue_api::provider::figure;
use banlieue_api::vm_claim::{ClaimPhase, VirtualMachineClaim, VirtualMachineClaimSpec};
use kube::ResourceExt;
use tokio::signal::unix::{SignalKind, signal};

use super::{Common, Progress, duration, print_line};
use crate::cluster::Cluster;
use crate::output::Output;

const DELETION_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    /// The VirtualMachinePool
    pool: String,
    /// The claim's name. By default, the pool's name with a random suffix
    #[arg(long)]
    name: Option<String>,
    /// Destroy the VM this long after it is bound, such as 30m
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    ttl: Option<Duration>,
    /// Destroy the VM when its guest shuts down
    #[arg(long)]
    release_on_shutdown: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    common: Common,
}

impl Arguments {
    pub async fn run(mut self) -> Result<ExitCode> {
        let cluster = self.common.cluster.connect().await?;
        let pool = cluster.get::<VirtualMachinePool>(&self.pool).await?.name_any();
        let spec = VirtualMachineClaimSpec {
            pool_ref: Some(NameRef { name: pool.clone() }),
            ttl_seconds: self.ttl.map(|ttl| figure(ttl.as_secs())),
            release_on_shutdown: self.release_on_shutdown,
            ..VirtualMachineClaimSpec::default()
        };
        let mut claim = VirtualMachineClaim::new("", spec);
        (claim.metadata.name, claim.metadata.generate_name) =
            (self.name, Some(format!("{}-", clip(&pool, 57))));
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let created = cluster.api().create(&cluster.manager.post_params(), &claim).await?;
        self.common.is_quiet = self.output.is_for_programs();
        if !self.common.is_quiet {
            print_line(
                &created,
                &format!("claims a VM of {pool}. Deleting the claim destroys that VM"),
            );
        }
        claim = created.clone();
        let keep_and_report = |version: &VirtualMachineClaim| {
            claim = version.clone();
            progress_of(version)
        };
        let outcome = tokio::select! {
            biased;
            outcome = self.common.wait_for(&cluster, &created, keep_and_report) => outcome,
            _ = interrupt.recv() => Err(anyhow!("the wait was interrupted")),
            _ = terminate.recv() => Err(anyhow!("the wait was interrupted")),
        };
        if let Err(cause) = outcome {
            let name = created.name_any();
            let deletion =
                tokio::time::timeout(DELETION_TIMEOUT, delete_if_pending(&cluster, &created)).await;
            let kept = deletion.unwrap_or_else(|elapsed| Err(elapsed.into()));
            claim = kept.map_err(|error| {
                anyhow!("cannot delete the unbound claim ({error}); run kubectl delete vmclaim {name}")
            })?.with_context(|| {
                format!("{name} got no VM and was deleted; see kubectl describe vmpool {pool}, or use a longer --timeout")
            })?;
            match progress_of(&claim) {
                Progress::Done(text) if !self.common.is_quiet => print_line(&claim, &text),
                Progress::Done(_) => {}
                Progress::Failed(_) | Progress::Waiting(_) => return Err(cause),
            }
        }
        claim.metadata.managed_fields = None;
        self.output.print(&claim, |_| ()).map(|()| ExitCode::SUCCESS)
    }
}

/// Deletes a claim that is still pending, since it would later take a VM that nobody waits for.
/// Returns the claim if it is no longer pending.
async fn delete_if_pending(
    cluster: &Cluster,
    created: &VirtualMachineClaim,
) -> Result<Option<VirtualMachineClaim>> {
    let api = cluster.api::<VirtualMachineClaim>();
    loop {
        let live = api.get_opt(&created.name_any()).await?;
        let Some(claim) = live.filter(|claim| claim.uid() == created.uid()) else {
            return Ok(None);
        };
        if !matches!(progress_of(&claim), Progress::Waiting(_)) {
            return Ok(Some(claim));
        }
        match cluster.manager.delete_unchanged(&api, &claim.metadata).await {
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            deleted => return Ok(deleted.map(|()| None)?),
        }
    }
}

fn progress_of(claim: &VirtualMachineClaim) -> Progress {
    let status = claim.status.clone().unwrap_or_default();
    let message = status
        .conditions
        .get(Bound)
        .map_or("waiting for the controller".into(), |bound| bound.message.clone());
    match (status.phase, status.virtual_machine_ref) {
        (ClaimPhase::Bound, Some(vm)) => {
            let address = status
                .addresses
                .first()
                .map(|first| format!(" at {}", first.address))
                .unwrap_or_default();
            Progress::Done(format!("is bound to VM {}{address}", vm.name))
        }
        (ClaimPhase::Failed | ClaimPhase::Releasing, _) => Progress::Failed(message),
        _ => Progress::Waiting(message),
    }
}
