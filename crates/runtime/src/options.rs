//! The flags that every role takes.

use std::path::PathBuf;

#[derive(Clone, Debug, clap::Args)]
pub struct RoleOptions {
    /// The kubeconfig file. By default, KUBECONFIG, ~/.kube/config or the pod's service account
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// The namespace to serve. By default all, or for a provider the kubeconfig's
    #[arg(long, short, env = "BANLIEUE_NAMESPACE")]
    pub namespace: Option<String>,

    /// The port for /livez and /readyz; 0 picks a free one
    #[arg(long, env = "BANLIEUE_HEALTH_PORT", value_name = "PORT", default_value_t = 8081)]
    pub health_port: u16,

    /// The port for /metrics; 0 picks a free one
    #[arg(long, env = "BANLIEUE_METRICS_PORT", value_name = "PORT", default_value_t = 8080)]
    pub metrics_port: u16,

    /// How log lines look
    #[arg(long, env = "RUST_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,

    /// A level, or a filter such as debug,kube=warn
    #[arg(long, env = "BANLIEUE_LOG_LEVEL", value_name = "FILTER", default_value = "info")]
    pub log_level: String,

    /// An OTLP/HTTP collector to send traces to, such as http://collector:4318
    #[arg(long, env = "OTEL_EXPORTER_OTLP_ENDPOINT", value_name = "URL")]
    pub otlp_endpoint: Option<String>,

    /// Work at once, without a Lease. Only for a single replica
    #[arg(long, env = "BANLIEUE_NO_LEADER_ELECT")]
    pub no_leader_elect: bool,

    /// The Lease's namespace. By default, the pod's or the kubeconfig's
    #[arg(long, env = "BANLIEUE_LEADER_ELECTION_NAMESPACE", value_name = "NAMESPACE")]
    pub leader_election_namespace: Option<String>,

    /// The Lease's name. By default, one made from the role's
    #[arg(long, env = "BANLIEUE_LEADER_ELECTION_ID", value_name = "NAME")]
    pub leader_election_id: Option<String>,

    /// This replica's name in the Lease. By default, the host name and a random suffix
    #[arg(long, env = "BANLIEUE_LEADER_ELECTION_IDENTITY", value_name = "NAME")]
    pub leader_election_identity: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}
