//! The world's one object store, which is reached over a site's link and so meets its faults.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;

use super::link::Connection;
use crate::Simulation;

#[derive(Default)]
pub struct Bucket {
    objects: InMemory,
    /// `InMemory` dates objects by the real clock, so each would look years old to a role.
    written_at: Mutex<BTreeMap<Path, SystemTime>>,
}

impl Bucket {
    fn dated(&self, mut object: ObjectMeta) -> ObjectMeta {
        if let Some(time) = self.written_at.lock().get(&object.location) {
            object.last_modified = (*time).into();
        }
        object
    }
}

#[derive(Clone)]
pub(super) struct RemoteStore(Connection, Arc<Bucket>);

impl RemoteStore {
    pub fn open(endpoint: &str) -> Self {
        let connection = Connection::open(endpoint, Arc::new(|_| ()));
        let bucket = connection.world.lock().bucket.clone();
        Self(connection, bucket)
    }

    async fn read<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.0.read(|_| Ok(())).await.map_err(failed)?;
        work.await
    }

    async fn change<T>(&self, what: String, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut has_arrived = false;
        let note_arrival = |_: &mut _| {
            has_arrived = true;
            Ok(())
        };
        let answer = self.0.change(&what, note_arrival).await.map_err(failed);
        if !has_arrived {
            answer?;
            return work.await;
        }
        let outcome = work.await;
        answer.and(outcome)
    }
}

fn failed(error: banlieue_provider::BackendError) -> Error {
    Error::Generic { store: "sim", source: error.into() }
}

impl fmt::Debug for RemoteStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.site)
    }
}

impl fmt::Display for RemoteStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

#[async_trait]
impl ObjectStore for RemoteStore {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.1.written_at.lock().insert(path.clone(), banlieue_api::env::now().into());
        self.change(format!("put {path}"), self.1.objects.put_opts(path, payload, options)).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.change(format!("begin {path}"), self.1.objects.put_multipart_opts(path, options)).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let found = self.read(self.1.objects.get_opts(path, options)).await?;
        Ok(GetResult { meta: self.1.dated(found.meta), ..found })
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path: Path| {
            let store = store.clone();
            async move {
                store
                    .change(format!("delete {path}"), store.1.objects.delete(&path))
                    .await
                    .map(|()| path)
            }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (store, prefix) = (self.clone(), prefix.cloned());
        let bucket = self.1.clone();
        let listed =
            async move { store.read(async { Ok(store.1.objects.list(prefix.as_ref())) }).await };
        stream::once(listed).try_flatten().map_ok(move |it| bucket.dated(it)).boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.read(self.1.objects.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.change(format!("copy to {to}"), self.1.objects.copy_opts(from, to, options)).await
    }
}

impl Simulation {
    /// The paths of all objects in the store.
    pub fn stored_objects(&self) -> Vec<String> {
        let objects = self
            .world
            .lock()
            .bucket
            .objects
            .list(None)
            .filter_map(async |it| Some(it.ok()?.location.into()));
        self.block_on(objects.collect())
    }

    /// Deletes an object, as someone else might.
    pub fn delete_object(&self, path: &str) {
        let bucket = self.world.lock().bucket.clone();
        let _ = self.block_on(bucket.objects.delete(&path.into()));
    }
}
