//! Refuses a static address that another guest of the cluster has.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use banlieue_provider::failure;
use parking_lot::Mutex;

use crate::Result;
use crate::cluster::Cluster;
use crate::inventory::Guest;
use crate::mark::MachineMark;

/// The static addresses of VMs that are being created and may have no mark yet, each with its machine's name.
#[derive(Default)]
pub struct AddressClaims(Mutex<HashMap<IpAddr, String>>);

pub struct Claim<'a>(&'a AddressClaims, &'a [IpAddr]);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.0.lock().retain(|address, _| !self.1.contains(address));
    }
}

impl AddressClaims {
    pub async fn claim<'a>(
        &'a self,
        cluster: &Cluster,
        mark: &'a MachineMark,
    ) -> Result<Claim<'a>> {
        let taken = |address: &IpAddr, holder: String| {
            Err(failure!(
                AddressTaken,
                "the address {address} is configured for {holder}; give one of the two another"
            ))
        };
        let claim = {
            let mut claims = self.0.lock();
            if let Some((address, name)) =
                mark.addresses.iter().find_map(|address| claims.get_key_value(address))
            {
                return taken(address, format!("machine {name}"));
            }
            claims
                .extend(mark.addresses.iter().map(|address| (*address, mark.common.name.clone())));
            Claim(self, &mark.addresses)
        };
        if mark.addresses.is_empty() {
            return Ok(claim);
        }
        let clash = |guest: &Guest| {
            let is_other =
                guest.summary.owner != Some(mark.common.identity()) && !guest.summary.is_template;
            guest
                .summary
                .addresses
                .iter()
                .copied()
                .find(|address| is_other && mark.addresses.contains(address))
        };
        cluster.list_unmanaged(Duration::from_secs(30)).await?;
        cluster.read_guests(|guest| clash(guest).is_some()).await?;
        match cluster
            .inventory
            .lock()
            .guests
            .values()
            .find_map(|guest| Some((clash(guest)?, guest.place())))
        {
            Some((address, holder)) => taken(&address, holder.to_string()),
            None => Ok(claim),
        }
    }
}
