//! How a request or a task fails.

use std::collections::BTreeMap;
use std::fmt;

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: u16,
    pub message: String,
    /// By parameter.
    pub errors: BTreeMap<String, String>,
}

impl Failure {
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), errors: BTreeMap::new() }
    }

    pub fn parameters(errors: BTreeMap<String, String>) -> Self {
        Self { errors, ..Self::new(400, "Parameter verification failed.") }
    }

    pub fn parameter(name: &str, text: impl Into<String>) -> Self {
        Self::parameters([(name.into(), text.into())].into())
    }

    pub fn forbidden(what: &str) -> Self {
        match what {
            "" => Self::new(403, "Permission check failed"),
            _ => Self::new(403, format!("Permission check failed ({what})")),
        }
    }

    pub fn no_route(method: &str, path: &str) -> Self {
        Self::new(501, format!("Method '{method} {path}' not implemented"))
    }

    pub fn prefixed(self, prefix: &str) -> Self {
        Self::new(500, format!("{prefix}{self}"))
    }
}

/// As the exit status of a task.
impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.status != 500 {
            write!(out, "{} ", self.status)?;
        }
        out.write_str(&self.message)?;
        self.errors.iter().try_for_each(|(name, text)| write!(out, " {name}: {text}"))
    }
}

impl std::error::Error for Failure {}

/// The plain error of a handler.
macro_rules! error {
    ($($text:tt)+) => { $crate::pve::failure::Failure::new(500, format!($($text)+)) };
}

macro_rules! refuse_if {
    ($condition:expr, $name:expr => $($text:tt)+) => {
        if $condition {
            return Err($crate::pve::failure::Failure::parameter($name, format!($($text)+)));
        }
    };
    ($condition:expr, $($text:tt)+) => {
        if $condition {
            return Err($crate::pve::failure::error!($($text)+));
        }
    };
}

pub(super) use {error, refuse_if};
