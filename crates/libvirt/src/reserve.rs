//! Keeps snapshots and imports out of the space that the Provider reserves in each pool.

use banlieue_api::provider::Provider;
use banlieue_provider::check_reserve;
use parking_lot::Mutex;

use crate::Result;
use crate::pool::StoragePool;

/// The bytes that are being written to each pool, which its free space does not show yet.
#[derive(Default)]
pub struct Reserve(Mutex<Vec<(String, u64)>>);

/// Its bytes count as taken until it is dropped.
pub struct Claim<'a> {
    reserve: &'a Reserve,
    entry: (String, u64),
}

impl Reserve {
    /// Fails with `OutOfCapacity` if `bytes` more would take `pool` below its reserve.
    pub fn claim(&self, provider: &Provider, pool: &StoragePool, bytes: u64) -> Result<Claim<'_>> {
        let mut claims = self.0.lock();
        let name = &pool.pool.name;
        let claimed = claims.iter().filter(|(pool, _)| pool == name).map(|(_, bytes)| bytes).sum();
        let space = [pool.capacity, pool.available.saturating_sub(claimed)];
        check_reserve(provider, format!("storage pool {name}"), space, bytes)?;
        claims.push((name.clone(), bytes));
        Ok(Claim { reserve: self, entry: (name.clone(), bytes) })
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut claims = self.reserve.0.lock();
        if let Some(index) = claims.iter().position(|entry| *entry == self.entry) {
            claims.swap_remove(index);
        }
    }
}
