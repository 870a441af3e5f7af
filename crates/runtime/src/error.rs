//! Why a reconcile, or a whole role, stopped.

use banlieue_api::condition::{Problem, Reason};

/// A reconcile that ends with one of these is tried again, with back-off.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", describe(.0))]
    Kubernetes(#[from] kube::Error),
    #[error(transparent)]
    Problem(#[from] Problem),
}

impl Error {
    /// Whether a write was based on an outdated cache, which mends itself.
    pub fn is_stale(&self) -> bool {
        matches!(self, Self::Kubernetes(kube::Error::Api(status)) if status.code == 409)
    }

    /// What to put in a condition.
    pub fn problem(&self) -> Problem {
        match self {
            Self::Problem(problem) => problem.clone(),
            Self::Kubernetes(_) => Problem::new(Reason::KubernetesRefused, self.to_string()),
        }
    }
}

impl From<banlieue_lifecycle::BackendError> for Error {
    fn from(error: banlieue_lifecycle::BackendError) -> Self {
        Self::Problem(error.into())
    }
}

pub(crate) fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => {
            format!("the API server answered {}: {}", status.code, status.message.trim())
        }
        kube::Error::HyperError(_) | kube::Error::Service(_) => {
            format!("the API server did not answer: {}", root_cause(error))
        }
        other => format!("the API server did not answer: {other}"),
    }
}

/// The innermost error. Those around it say little more than that a connection has failed.
pub fn root_cause<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> &'a (dyn std::error::Error + 'static) {
    // An I/O error's `source` skips the error that it wraps.
    let wrapped = error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref());
    wrapped.map(|inner| inner as _).or(error.source()).map_or(error, root_cause)
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("no usable Kubernetes configuration ({0}); pass --kubeconfig or set KUBECONFIG")]
    Kubeconfig(String),
    #[error("--log-level is not a level or a filter such as debug,kube=warn: {0}")]
    LogLevel(String),
    #[error("cannot listen on port {port} ({source}); choose another with {flag}, or 0 for any")]
    Listen { flag: &'static str, port: u16, source: std::io::Error },
    #[error("--otlp-endpoint cannot be used: {0}")]
    Otlp(String),
    #[error("cannot listen for signals: {0}")]
    Signals(#[source] std::io::Error),

    #[error("told to stop before the work was done")]
    Stopped,
    #[error("lost the Lease {0}, so another replica may be working; stopping")]
    LeadershipLost(String),
}
