//! The error type, which distinguishes a missing capability from a failure at run time.

/// The reason that an operation on memory, a GPU or a communication library did not succeed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// This machine lacks the hardware, software or resources that the operation needs.
    #[error("{0}")]
    Unavailable(String),
    /// A call that was expected to succeed has failed.
    #[error("{0}")]
    Failed(String),
}

/// The result of an operation on memory or a GPU.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Converts the failure of a setup call into [`Error::Unavailable`], with the prefix "cannot `what`".
    pub(crate) fn into_unavailable(self, what: impl std::fmt::Display) -> Self {
        Self::Unavailable(format!("cannot {what}: {self}"))
    }
}
