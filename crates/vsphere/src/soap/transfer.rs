//! Sends files: to a datastore through vCenter, and to a host under an import's lease.

use std::time::{Duration, Instant};

use banlieue_provider::{BackendError, During, ImageFile, bail, failure, task_poll, tls};
use reqwest::RequestBuilder;
use reqwest::header::{CONTENT_TYPE, COOKIE};
use url::Url;

use super::client::{Client, request};
use super::fault;
use super::xml::{Ref, Xml};
use crate::Result;

/// A lease ends after five minutes with no word of progress.
const RENEWAL: Duration = Duration::from_secs(20);

async fn send(request: RequestBuilder, file: &ImageFile) -> Result<()> {
    let response =
        file.attach(request, "", "").send().await.map_err(|error| tls::no_answer(&error, true))?;
    match response.status() {
        status if status.is_success() => Ok(()),
        status => Err(failure!(
            Invalid,
            "the upload is answered with {status}; check the datastore's room, and the user's privileges"
        )),
    }
}

impl Client {
    /// `path` is `[DATASTORE] FOLDER/FILE`, and `datacenter` a path in the inventory.
    pub(super) fn file_url(&self, datacenter: &str, path: &str) -> Url {
        let (datastore, path) = path.trim_start_matches('[').split_once(']').unwrap_or_default();
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.clear().push("folder").extend(path.trim_start().split('/'));
        }
        url.query_pairs_mut().append_pair("dcPath", datacenter).append_pair("dsName", datastore);
        url
    }

    pub async fn upload(&self, datacenter: &str, path: &str, file: &ImageFile) -> Result<()> {
        send(
            self.http
                .put(self.file_url(datacenter, path))
                .header(COOKIE, &self.session().await?.cookie)
                .header(CONTENT_TYPE, "application/octet-stream"),
            file,
        )
        .await
    }

    /// vCenter's reading of an OVF: its `importSpec`, and a `fileItem` for each file to send.
    pub async fn import_spec(
        &self,
        descriptor: &str,
        pool: &Ref,
        datastore: &Ref,
        settings: Xml,
    ) -> Result<Xml> {
        let create = self
            .request_to("ovfManager", "CreateImportSpec")
            .await?
            .with("ovfDescriptor", descriptor);
        let read = self
            .call(
                create
                    .to("resourcePool", pool)
                    .to("datastore", datastore)
                    .child(settings.named("cisp")),
            )
            .await?;
        match read.at("error") {
            Some(error) => Err(BackendError::from(fault::from_localized(error))
                .during("read the OVA's descriptor")),
            None => Ok(read),
        }
    }

    /// Returns the lease. The VM exists from now on.
    pub async fn begin_import(
        &self,
        pool: &Ref,
        spec: Xml,
        folder: &Ref,
        host: &Ref,
    ) -> Result<Ref> {
        Ok(self
            .call(
                request("ImportVApp", pool)
                    .child(spec.named("spec"))
                    .to("folder", folder)
                    .to("host", host),
            )
            .await?
            .reference())
    }

    /// `files` has each `fileItem` with its content. Returns the VM.
    pub async fn finish_import(&self, lease: &Ref, files: &[(&Xml, ImageFile)]) -> Result<Ref> {
        let outcome = self.fill(lease, files).await;
        let end = if outcome.is_ok() {
            request("HttpNfcLeaseComplete", lease)
        } else {
            request("HttpNfcLeaseAbort", lease)
        };
        let end = self.call(end).await;
        outcome.and_then(|vm| end.map(|_| vm))
    }

    async fn fill(&self, lease: &Ref, files: &[(&Xml, ImageFile)]) -> Result<Ref> {
        let info = self.await_lease(lease).await?;
        for (item, file) in files {
            let Some(device) = info
                .all("deviceUrl")
                .find(|device| device.text_at("importKey") == item.text_at("deviceId"))
            else {
                bail!(Invalid, "vCenter has no place for {}", item.text_at("path"));
            };
            // A star stands for the server that we are talking to.
            let url = device.text_at("url").replacen(
                "https://*",
                &self.url.origin().ascii_serialization(),
                1,
            );
            // A host's certificate may come from another CA than vCenter's, which vouches for it here.
            let http = match device.text_at("sslThumbprint") {
                print if print.is_empty() || device.text_at("url").starts_with("https://*") => {
                    self.http.clone()
                }
                print => tls::client_with(Some(tls::Trust::of_thumbprint(print)), RENEWAL)?,
            };
            let upload = match item.text_at("create") {
                "true" => http.put(url).header("Overwrite", "t"),
                _ => http.post(url).header(CONTENT_TYPE, "application/x-vnd.vmware-streamVmdk"),
            };
            let report = || {
                self.call(
                    request("HttpNfcLeaseProgress", lease).with("percent", file.percent_sent()),
                )
            };
            report().await?;
            let renew = async {
                loop {
                    tokio::time::sleep(RENEWAL).await;
                    let _ = report().await;
                }
            };
            tokio::select! {
                sent = send(upload, file) => sent.during("upload to the ESXi host, which useContentLibrary would spare")?,
                () = renew => {}
            }
        }
        Ok(info.at("entity").map(Xml::reference).unwrap_or_default())
    }

    async fn await_lease(&self, lease: &Ref) -> Result<Xml> {
        let started = Instant::now();
        loop {
            let read = self.read(lease, &["state", "info", "error"]).await?;
            match (read.text("state"), read.get("info"), read.get("error")) {
                ("initializing", ..) => tokio::time::sleep(task_poll(started.elapsed())).await,
                ("ready", Some(info), _) => return Ok(info.clone()),
                (_, _, Some(error)) => return Err(fault::from_localized(error).into()),
                (state, ..) => {
                    bail!(Invalid, "the import's lease is {state}");
                }
            }
        }
    }
}
