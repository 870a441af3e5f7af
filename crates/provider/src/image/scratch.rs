//! Shares the pod's scratch volume among the images that are being imported. The kubelet evicts a
//! pod that overfills it, and that would stop the work on every VM of the Provider.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use banlieue_api::image::IMPORT_SCRATCH_GIB;

const LIMIT: u64 = IMPORT_SCRATCH_GIB << 30;

/// Counts the bytes that all images take up.
#[derive(Default)]
pub struct Scratch(Arc<AtomicU64>);

/// One image's share, which is given back when this is dropped.
pub struct Space {
    all: Arc<AtomicU64>,
    own: u64,
}

impl Scratch {
    pub fn space(&self) -> Space {
        Space { all: self.0.clone(), own: 0 }
    }
}

impl Space {
    pub fn size(&self) -> u64 {
        self.own
    }

    pub fn grow(&mut self, bytes: u64) -> Result<(), String> {
        self.own += bytes;
        let all = self.all.fetch_add(bytes, Ordering::Relaxed) + bytes;
        if self.own > LIMIT {
            return Err(format!(
                "the image holds more than {IMPORT_SCRATCH_GIB} GiB of data; put it on the backend yourself, and name it in ref"
            ));
        }
        if all > LIMIT {
            return Err(format!(
                "other imports fill the provider's {IMPORT_SCRATCH_GIB} GiB of scratch space; this one is tried again later"
            ));
        }
        Ok(())
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        self.all.fetch_sub(self.own, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_share_one_limit_and_give_their_space_back() {
        let scratch = Scratch::default();
        let mut first = scratch.space();
        first.grow(LIMIT - 1).unwrap();
        assert!(scratch.space().grow(2).unwrap_err().contains("other imports"));
        drop(first);
        let mut second = scratch.space();
        second.grow(LIMIT).unwrap();
        assert!(second.grow(1).unwrap_err().contains("more than"));
    }
}
