//! Whether the target's QEMU and CPU can run the domain. Hosts that were bought or updated at
//! different times often differ.

use banlieue_provider::best_effort;

use super::{Target, Transfer};
use crate::Result;
use crate::host::Platform;
use crate::xml::{self, Query};

/// Why it cannot. `is_off` says that the guest has no memory to keep.
pub(super) async fn objection(
    this: &Transfer<'_>,
    target: &Target<'_>,
    is_off: bool,
) -> Result<Option<String>> {
    let own = &this.own;
    let rpc = &this.source.rpc;
    let there = Platform::probe(&target.session.rpc, target.scope.provider).await?;
    if let Err(error) = there.check_machine_type(&own.present.machine_type) {
        return Ok(Some(error.message));
    }
    // A running domain's XML has what `host-model` came to at its start.
    let text =
        if is_off { own.stored_xml.clone() } else { rpc.live_domain_xml(&own.domain).await? };
    let named = named_cpu(&text)?;
    let own_cpu = Platform::probe(rpc, this.scope.provider).await?.own_cpu;
    // With the same CPU and the same QEMU on both hosts, the comparison could only be wrong.
    if own_cpu == there.own_cpu || (is_off && named.is_none()) {
        return Ok(None);
    }
    let cpu = named.unwrap_or(own_cpu);
    let fits = can_provide(target, &own.present.domain_type, &cpu).await?;
    let remedy = match is_off {
        true => "give its class a cpuModel that the target has",
        false => {
            "power it off to migrate it, and give the Providers a common cpuModel with banlieue discover --peer"
        }
    };
    Ok((!fits).then(|| format!("the target's CPU lacks features that the VM's has; {remedy}")))
}

/// For a domain that will boot there.
pub async fn lacks_named_cpu(target: &Target<'_>, domain_type: &str, xml: &str) -> Result<bool> {
    let Some(cpu) = named_cpu(xml)? else { return Ok(false) };
    Ok(!can_provide(target, domain_type, &cpu).await?)
}

fn named_cpu(text: &str) -> Result<Option<String>> {
    Ok(xml::parse(text)?.root_element().all("cpu").pop().and_then(|cpu| {
        let is_named =
            matches!(cpu.get("@mode"), None | Some("custom")) && cpu.get("model").is_some();
        is_named.then(|| text[cpu.range()].to_owned())
    }))
}

async fn can_provide(target: &Target<'_>, domain_type: &str, cpu: &str) -> Result<bool> {
    match target.session.rpc.can_provide_cpu(domain_type, cpu).await {
        // An older libvirt does not know a newer one's models and features.
        Err(error) if error.message.to_lowercase().contains("unknown") => Ok(false),
        // If the host cannot tell, the start itself will.
        answer => Ok(best_effort(answer)?.unwrap_or(true)),
    }
}
