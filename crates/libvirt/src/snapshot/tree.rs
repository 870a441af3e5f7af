//! A domain's record of layers, in line with its files.

use banlieue_provider::bail;

use crate::Result;
use crate::dependants::{domain_using, overlay_on};
use crate::domain::Drive;
use crate::domain::layers::{self, Chain, Layers};
use crate::listing::Listing;
use crate::own_vm::OwnVm;
use crate::rpc::Domain;
use crate::storage::delete_files;

/// Whoever has one must hold the backend's lock on storage.
pub struct Tree<'a> {
    own: &'a OwnVm<'a>,
    pub layers: Layers,
    stored: Layers,
    /// The machine's disks and volumes as the guest has them, with all their files.
    pub drives: Vec<Drive>,
    pub listing: Listing,
}

impl<'a> Tree<'a> {
    pub async fn read(own: &'a OwnVm<'a>) -> Result<Self> {
        let rpc = &own.session.rpc;
        let stored = own.stored.layers.clone()?;
        let mut drives = own.present.drives.clone();
        drives.retain(Drive::is_private_disk);
        // libvirt reads a file's backing file again only at a refresh.
        let paths = || drives.iter().map(|drive| &drive.path).chain(stored.files.keys());
        let listing = Listing::read(rpc, |pool| paths().any(|path| pool.holds(path))).await?;
        for drive in drives.iter_mut().filter(|drive| listing.file(&drive.path).is_some()) {
            drive.read_chain(rpc).await?;
        }
        let mut layers = stored.clone();
        layers.settle(&Chain::all(&drives));
        layers.rename_disks(&drives);
        Ok(Self { own, layers, stored, drives, listing })
    }

    pub async fn save(&mut self) -> Result<()> {
        if self.layers != self.stored {
            self.own.write_layers(&self.layers).await?;
            self.stored = self.layers.clone();
        }
        Ok(())
    }

    /// Names a domain or an overlay, other than this domain's own, that reads one of these layers.
    pub async fn outside_reader(&self, paths: &[&str]) -> Result<Option<String>> {
        self.reader(paths, Some(&self.own.domain)).await
    }

    async fn reader(&self, paths: &[&str], except: Option<&Domain>) -> Result<Option<String>> {
        let rpc = &self.own.session.rpc;
        if let Some((other, path)) = domain_using(rpc, paths, None, except).await? {
            return Ok(Some(format!("the domain {other} also uses {path}")));
        }
        let others = self.listing.volumes().filter(|it| !self.layers.files.contains_key(&it.key));
        if let Some(overlay) = overlay_on(rpc, paths, others.cloned().collect()).await? {
            return Ok(Some(overlay));
        }
        let OwnVm { session, scope, domain, .. } = self.own;
        match session.user_elsewhere(scope.provider, &self.listing, paths, Some(domain)).await {
            // The layers stay until the other host has answered.
            Err(error) if error.kind == banlieue_provider::ErrorKind::Busy => {
                Ok(Some(error.message))
            }
            answer => answer,
        }
    }

    /// Deletes the layers that nothing needs. One that a clone still reads stays for now.
    pub async fn collect_garbage(&mut self) -> Result<()> {
        let chains = Chain::all(self.drives.iter().chain(&self.own.stored.drives));
        loop {
            // The record must say that they are not needed before they go.
            self.save().await?;
            let garbage = self.layers.garbage(&chains);
            let mut deleted = 0;
            for path in &garbage {
                self.listing.pool_holding(path)?;
                if self.listing.beside(path).next().is_none() {
                    bail!(MissingReference, "the pool of {path} is empty; mount its file system");
                }
                let file = Vec::from_iter(self.listing.file(path).cloned());
                // The domain is read again too, since a snapshot whose reply was lost may just have ended.
                if file.is_empty() || self.reader(&[path], None).await?.is_none() {
                    delete_files(&self.own.session.rpc, &file).await?;
                    self.layers.files.remove(path);
                    deleted += 1;
                }
            }
            if deleted == 0 {
                return Ok(());
            }
            self.layers.settle(&Chain::all(&self.drives));
        }
    }
}

impl OwnVm<'_> {
    async fn write_layers(&self, record: &Layers) -> Result<()> {
        self.withdraw_definition().await?;
        let rpc = &self.session.rpc;
        let domain = rpc.domain_with(self.domain.uuid).await?;
        let xml = (!record.is_empty()).then(|| record.bare(domain.uuid).to_string());
        let written =
            rpc.set_metadata(&domain, layers::PREFIX, layers::NAMESPACE, xml.as_deref()).await;
        self.session.inventory.invalidate(domain.uuid);
        written
    }
}
