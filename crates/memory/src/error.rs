//! Failures, split by whether the machine lacks something or something broke.

/// Why memory or a GPU could not be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// This machine lacks what was asked for.
    #[error("{0}")]
    Unavailable(String),
    /// A call that should have worked did not.
    #[error("{0}")]
    Failed(String),
}

/// The result of an operation on memory or a GPU.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Reads a failed set-up call as something that this machine cannot do.
    pub(crate) fn cannot(self, what: impl std::fmt::Display) -> Self {
        Self::Unavailable(format!("cannot {what}: {self}"))
    }
}
