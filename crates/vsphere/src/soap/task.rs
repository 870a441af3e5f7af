//! Tasks: following one to its end, and finding those that nobody follows.

use std::time::Instant;

use banlieue_provider::{BackendError, ErrorKind, task_poll, unless_gone};

use super::client::Client;
use super::fault;
use super::properties::Object;
use super::xml::{Ref, Xml};
use crate::Result;

/// A running task that this process is not following.
pub struct UntrackedTask {
    /// Such as `VirtualMachine.clone`.
    pub what: String,
    /// Whether it was started with our credentials.
    pub is_ours: bool,
}

pub enum TaskState {
    Running {
        percent: u32,
    },
    /// A task that vCenter has forgotten counts as successful.
    Ended(Result<()>),
}

impl TaskState {
    fn of(info: &Xml) -> Self {
        let failure = || fault::from_localized(info.at("error").unwrap_or(info)).into();
        match info.text_at("state") {
            "success" => Self::Ended(Ok(())),
            "error" => Self::Ended(Err(failure())),
            _ => Self::Running { percent: info.parsed("progress").unwrap_or(0) },
        }
    }
}

struct Following<'a>(&'a Client, &'a Ref);

impl Drop for Following<'_> {
    fn drop(&mut self) {
        self.0.followed.lock().remove(self.1);
    }
}

impl Client {
    /// Starts a task, and returns its result.
    pub(super) async fn run(&self, request: Xml) -> Result<Xml> {
        let task = self.call(request).await?.reference();
        self.follow(&task).await
    }

    pub async fn follow(&self, task: &Ref) -> Result<Xml> {
        self.followed.lock().insert(task.clone());
        let _following = Following(self, task);
        let started = Instant::now();
        loop {
            let mut read = self.read(task, &["info"]).await.map_err(|error| {
                BackendError::new(ErrorKind::OutcomeUnknown, error.message)
                    .during("follow the task")
            })?;
            let info = read.properties.remove("info").unwrap_or_default();
            if let TaskState::Ended(result) = TaskState::of(&info) {
                return result.map(|()| info.at("result").cloned().unwrap_or_default());
            }
            tokio::time::sleep(task_poll(started.elapsed())).await;
        }
    }

    pub async fn task_state(&self, task: &Ref) -> Result<TaskState> {
        let read = unless_gone(self.read(task, &["info"]).await)?;
        let info = read.as_ref().and_then(|read| read.get("info"));
        Ok(info.map_or(TaskState::Ended(Ok(())), TaskState::of))
    }

    /// `object` must have been read with `recentTask`.
    pub async fn untracked_tasks(&self, object: &Object) -> Result<Vec<UntrackedTask>> {
        let is_untracked = |task: &Ref| !self.followed.lock().contains(task);
        let tasks: Vec<_> =
            object.list("recentTask").iter().map(Xml::reference).filter(is_untracked).collect();
        let mut found = unless_gone(self.read_all(&tasks, &["info"]).await)?.unwrap_or_default();
        if found.is_empty() {
            // One has been forgotten since it was listed, and that fails the whole read.
            for task in &tasks {
                found.extend(unless_gone(self.read(task, &["info"]).await)?);
            }
        }
        let user = &self.session().await?.user;
        let infos = found
            .iter()
            .filter(|task| is_untracked(&task.this))
            .filter_map(|task| task.get("info"));
        let running = infos.filter(|info| ["queued", "running"].contains(&info.text_at("state")));
        let describe = |info: &Xml| UntrackedTask {
            what: info.text_at("descriptionId").into(),
            is_ours: info.text_at("reason.userName").eq_ignore_ascii_case(user),
        };
        Ok(running.map(describe).collect())
    }
}
