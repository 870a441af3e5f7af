//! The static addresses that a pool hands out.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use banlieue_api::condition::{Problem, Reason};
use banlieue_api::pool::Addressing;
use ipnet::Ipv4Net;

fn range(text: &str) -> Option<RangeInclusive<Ipv4Addr>> {
    let text = text.trim();
    if let Ok(block) = text.parse::<Ipv4Net>() {
        return Some(block.network()..=block.broadcast());
    }
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    Some(low.trim().parse().ok()?..=high.trim().parse().ok()?).filter(|range| !range.is_empty())
}

/// At most `count` of those that are not `held`, in order.
pub fn free(
    addressing: &Addressing,
    mut held: HashSet<Ipv4Addr>,
    count: usize,
) -> Result<Vec<Ipv4Addr>, Problem> {
    let single = addressing
        .range_start
        .as_ref()
        .zip(addressing.range_end.as_ref())
        .map(|(low, high)| format!("{low}-{high}"));
    let read = |text: &String| {
        let message =
            || format!("addressing has {text:?}; write an IPv4 address, LOW-HIGH or a CIDR");
        range(text).ok_or_else(|| Problem::new(Reason::AddressRangeInvalid, message()))
    };
    let ranges = addressing.pool.iter().chain(&single).map(read).collect::<Result<Vec<_>, _>>()?;
    held.extend(
        addressing.subnet.gateway.as_ref().and_then(|gateway| gateway.parse::<Ipv4Addr>().ok()),
    );
    let is_a_host = |address: &Ipv4Addr| {
        Ipv4Net::new(*address, addressing.prefix).is_ok_and(|subnet| {
            subnet.prefix_len() > 30 || ![subnet.network(), subnet.broadcast()].contains(address)
        })
    };
    Ok(ranges
        .into_iter()
        .flatten()
        .filter(is_a_host)
        .filter(|address| held.insert(*address))
        .take(count)
        .collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn first(pool: &[&str], held: &[&str]) -> Result<String, Problem> {
        let addressing = from_value(
            json!({"interface": "lan", "prefix": 24, "gateway": "10.0.0.1", "pool": pool}),
        )
        .unwrap();
        let found =
            free(&addressing, held.iter().map(|address| address.parse().unwrap()).collect(), 4)?;
        Ok(found.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn entries_are_used_in_order_and_no_address_twice() {
        assert_eq!(
            first(&["10.0.0.9", "10.0.0.0/30", "10.0.0.9 - 10.0.0.20"], &["10.0.0.3"]).unwrap(),
            "10.0.0.9 10.0.0.2 10.0.0.10 10.0.0.11"
        );
        assert_eq!(first(&["10.0.0.254-10.0.0.255"], &[]).unwrap(), "10.0.0.254");
    }

    #[test]
    fn a_bad_entry_is_named() {
        for bad in ["10.0.0.9-10.0.0.2", "fd00::1", "10.0.0.0/33", ""] {
            assert!(
                first(&["10.0.0.9", bad], &[]).unwrap_err().message.contains(&format!("{bad:?}"))
            );
        }
    }
}
