//! Log output.

use std::io::IsTerminal;

use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

use crate::{LogFormat, RoleOptions, StartError};

/// The target of the one line that is logged for each change to a backend.
pub const AUDIT: &str = "audit";

pub(crate) fn start(options: &RoleOptions) -> Result<(), StartError> {
    // The SSH client's debug output holds what it sends, which includes user data.
    let directives = format!("kube_runtime=warn,{},russh=off,{AUDIT}=info", options.log_level);
    let filter =
        EnvFilter::try_new(directives).map_err(|error| StartError::LogLevel(error.to_string()))?;
    let lines = fmt::layer().with_writer(std::io::stderr);
    let lines = match options.log_format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(lines.with_filter(filter)).init();
    Ok(())
}
