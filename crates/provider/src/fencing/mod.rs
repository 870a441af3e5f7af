//! Powers off a host that has stopped answering, through the BMC that `spec.fencing` names for it.

mod redfish;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use banlieue_api::blueprint::Machine;
use banlieue_api::condition::{Problem, Reason, clip};
use banlieue_api::provider::{
    FENCING_MESSAGE_LIMIT, Fencing, FencingReport, FencingState, Provider,
};
use banlieue_lifecycle::fencing::objection;
use banlieue_runtime::{Error, Next, Waker, Watch};
use kube::runtime::reflector::ObjectRef;
use tokio::sync::watch::Sender;
use tokio::time::Instant;

use self::redfish::Bmc;
use crate::context::Context;
use crate::{Access, Backend, Result, bail};

/// While a host is silent, and not yet off.
const RETRY: Duration = Duration::from_secs(5);
/// A BMC whose password has changed should be noticed before it is needed.
const CHECK_INTERVAL: Duration = Duration::from_secs(3600);
/// BMCs lock a user out who keeps failing to log in.
const FAILED_CHECK_INTERVAL: Duration = Duration::from_secs(120);

const WRONG_BMC: &str =
    "the BMC said that the host was off while it answered; check that the endpoint is this host's";

/// What this process knows of its backend as a whole. A status may be from a backup.
#[derive(Default)]
pub struct Outage {
    is_fenced: bool,
    pub is_unreachable: bool,
}

/// By failure domain. Losing it in a restart only makes a host's wait begin again.
#[derive(Default)]
pub struct Memory {
    silent_since: BTreeMap<String, Instant>,
    /// With the entry that was checked, and when to check again.
    checks: BTreeMap<String, (Fencing, Instant, Result<(), String>)>,
}

pub fn wire(providers: &mut Watch<Provider>, waker: Waker<Provider>) -> Sender<Outage> {
    let outage = Sender::<Outage>::default();
    let sender = outage.clone();
    providers.on_change(move |change| {
        let provider = change.object;
        sender.send_modify(|outage| outage.is_fenced = provider.is_wholly_fenced());
        if !(provider.spec.fencing.is_empty() && provider.fencing_reports().is_empty()) {
            waker.wake(ObjectRef::from_obj(provider));
        }
    });
    outage
}

impl<B: Backend> Context<B> {
    /// Gives `read` up once the backend is known to be off. Waiting for a dead host's time-outs would hold up its failovers.
    pub async fn unless_off<T>(&self, read: impl Future<Output = Result<T>>) -> Result<T> {
        let mut outage = self.outage.subscribe();
        let off = async { drop(outage.wait_for(|it| it.is_fenced && it.is_unreachable).await) };
        tokio::select! {
            biased;
            () = off => bail!(Unreachable, "the host is fenced, and does not answer"),
            result = read => result,
        }
    }
}

pub async fn reconcile<B: Backend>(
    provider: Arc<Provider>,
    context: Arc<Context<B>>,
) -> Result<Next, Error> {
    if provider.is_paused() {
        context.fencing.lock().silent_since.clear();
        return Ok(Next::OnChange);
    }
    let mut reports = Vec::new();
    for entry in &provider.spec.fencing {
        let Some((state, message)) = examine(&context, &provider, entry).await? else { continue };
        let message = clip(&message, FENCING_MESSAGE_LIMIT).into();
        reports.push(FencingReport {
            failure_domain: entry.failure_domain.clone(),
            state,
            message,
        });
    }
    let is_silent = reports.iter().any(|report| report.state == FencingState::Silent);
    let old = provider.fencing_reports();
    if reports != old {
        let replace = |_: &Provider, list: &mut Vec<_>| {
            list.clone_from(&reports);
            Ok(())
        };
        crate::provider::edit_list(&context, "fencing", Provider::fencing_reports, replace).await?;
        // The Provider's `Ready` repeats what is wrong with a BMC.
        context.wakers.provider.enqueue(context.wakers.provider_key());
    }
    for report in reports.iter().filter(|it| it.state == FencingState::Off && !old.contains(it)) {
        let message = format!("the BMC of {} has confirmed that it is off", report.failure_domain);
        tracing::warn!("{message}");
        context
            .manager
            .events
            .warning(&*provider, &Problem::new(Reason::OutOfService, message))
            .await;
    }
    Ok(Next::After(if is_silent { RETRY } else { FAILED_CHECK_INTERVAL }))
}

/// `None` for a failure domain that the backend has never shown.
async fn examine<B: Backend>(
    context: &Context<B>,
    provider: &Provider,
    entry: &Fencing,
) -> Result<Option<(FencingState, String)>, Error> {
    let name = &entry.failure_domain;
    let Some(domain) = provider.failure_domains().iter().find(|it| it.name == *name) else {
        return Ok(None);
    };
    if !B::DOMAINS_ARE_HOSTS {
        let message = format!("a failure domain of {} is not one host", B::Machine::BACKEND);
        return Ok(Some((FencingState::Unusable, message)));
    }
    if provider.reaches(domain) {
        context.fencing.lock().silent_since.remove(name);
        return Ok(Some(match check(context, provider, entry).await {
            Ok(()) => (FencingState::Armed, String::new()),
            Err(cause) => (FencingState::Unusable, cause),
        }));
    }
    // A host that someone has powered on again needs time to boot, so it is not powered off twice.
    // And the word of another host's BMC proves nothing.
    let last = provider.fencing_reports().iter().find(|it| it.failure_domain == *name);
    if let Some(last) = last.filter(|it| it.state == FencingState::Off || it.message == WRONG_BMC) {
        return Ok(Some((last.state, last.message.clone())));
    }
    Ok(Some(match fence(context, provider, entry).await? {
        Ok(()) => (FencingState::Off, String::new()),
        Err(obstacle) => (FencingState::Silent, obstacle),
    }))
}

/// The inner error says why the host is not off yet.
async fn fence<B: Backend>(
    context: &Context<B>,
    provider: &Provider,
    entry: &Fencing,
) -> Result<Result<(), String>, Error> {
    let name = &entry.failure_domain;
    let wait_again = |obstacle| {
        context.fencing.lock().silent_since.insert(name.clone(), Instant::now());
        Ok(Err(obstacle))
    };
    let since =
        *context.fencing.lock().silent_since.entry(name.clone()).or_insert_with(Instant::now);
    if since.elapsed() < entry.delay() {
        let reported = provider.fencing_reports().iter().find(|it| it.failure_domain == *name);
        let obstacle =
            reported.filter(|it| it.state == FencingState::Silent).map(|it| it.message.clone());
        let waiting = || format!("waiting {} s, in case it answers again", entry.delay().as_secs());
        return Ok(Err(obstacle.unwrap_or_else(waiting)));
    }
    // When our own connection returns, the hosts are heard from one by one. So the wait begins again after each obstacle.
    let all = context.manager.served::<Provider>().list(&Default::default()).await?.items;
    if let Some(objection) = objection(&all, provider, name) {
        return wait_again(objection);
    }
    let Some(Ok(backend)) = context.backend() else {
        return wait_again(
            "the provider cannot log in, so it cannot tell whether the host is alive".into(),
        );
    };
    if !backend.is_silent(provider, name).await {
        return wait_again("the host is alive, though it cannot be managed".into());
    }
    let powered_off =
        async { Ok::<_, Problem>(open(context, provider, entry).await?.power_off().await?) };
    powered_off.await.map_or_else(|problem| wait_again(problem.message), |()| Ok(Ok(())))
}

/// Whether the BMC of a host that answers could power it off.
async fn check<B: Backend>(
    context: &Context<B>,
    provider: &Provider,
    entry: &Fencing,
) -> Result<(), String> {
    if let Some((checked, due, outcome)) = context.fencing.lock().checks.get(&entry.failure_domain)
        && checked == entry
        && *due > Instant::now()
    {
        return outcome.clone();
    }
    let is_off = async { Ok::<_, Problem>(open(context, provider, entry).await?.is_off().await?) };
    let outcome = match is_off.await {
        Ok(false) => Ok(()),
        Ok(true) => Err(WRONG_BMC.into()),
        Err(problem) => Err(problem.message),
    };
    let due = Instant::now() + if outcome.is_ok() { CHECK_INTERVAL } else { FAILED_CHECK_INTERVAL };
    let known = (entry.clone(), due, outcome.clone());
    context.fencing.lock().checks.insert(entry.failure_domain.clone(), known);
    outcome
}

async fn open<B: Backend>(
    context: &Context<B>,
    provider: &Provider,
    entry: &Fencing,
) -> Result<Bmc, Problem> {
    let mut with_bmc = provider.clone();
    with_bmc.spec.connection.clone_from(&entry.redfish);
    Bmc::new(&Access::fetch(&context.manager, &with_bmc, true).await?)
}
