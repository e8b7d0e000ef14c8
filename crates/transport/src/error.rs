//! The error type of the transport layer.

use ferrybench_bootstrap as bootstrap;
use ferrybench_memory as memory;
use ferrybench_record::{Cause, CauseCode};

/// The reason why connecting or transferring failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request cannot run on this machine.
    #[error("{0}")]
    Unavailable(String),
    /// The request cannot run here, and both ranks of the pair get this error, so they can fall back to another
    /// transport or protocol together.
    #[error(transparent)]
    Unsupported(Rejection),
    /// The caller violated the interface, for example with a span outside its buffer.
    #[error("{0}")]
    Misuse(String),
    /// A socket or a queue pair (QP) that carries messages failed.
    #[error("the data connection failed: {0}")]
    Connection(#[from] std::io::Error),
    /// An allocation, a GPU call or a call into a loaded library failed.
    #[error(transparent)]
    Memory(#[from] memory::Error),
    /// Another rank failed or timed out, or the control channel failed.
    #[error(transparent)]
    Ranks(#[from] bootstrap::Error),
}

/// The reason why both ranks of a pair rejected a transport.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Rejection {
    pub(crate) reason: String,
    pub(crate) cause: Cause,
}

/// The result of a transport operation.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Returns whether the machine lacks a capability, as opposed to a failure at run time.
    pub fn is_unavailable(&self) -> bool {
        matches!(
            self,
            Self::Unavailable(_)
                | Self::Unsupported(_)
                | Self::Memory(memory::Error::Unavailable(_))
                | Self::Ranks(bootstrap::Error::Unavailable(_) | bootstrap::Error::Failed { unavailable: true, .. })
        )
    }

    /// Returns the error's cause code, and its text without the name of the rank or the transport that reported it.
    pub fn cause(&self) -> Cause {
        let code = if self.is_unavailable() { CauseCode::Unavailable } else { CauseCode::RuntimeError };
        match self {
            Self::Unsupported(rejection) => rejection.cause.clone(),
            Self::Ranks(bootstrap::Error::Failed { message, .. }) => code.with_text(message),
            other => code.with_text(other.to_string()),
        }
    }

    /// Builds an error that both ranks of a pair return.
    pub(crate) fn reject(code: CauseCode, reason: String) -> Self {
        Self::Unsupported(Rejection { cause: code.with_text(&reason), reason })
    }

    /// Converts the error of a call that fails on both ranks alike, so that an unavailable resource allows a fallback.
    pub fn from_collective(error: bootstrap::Error) -> Self {
        match error {
            bootstrap::Error::Unavailable(why) => Self::reject(CauseCode::Unavailable, why),
            other => other.into(),
        }
    }

    /// Builds a [`Misuse`](Self::Misuse) error. It is marked cold to keep the allocation out of the timed code.
    #[cold]
    pub(crate) fn misuse(what: &str) -> Self {
        Self::Misuse(what.into())
    }

    /// Returns an error unless a send and its matching receive have the same length.
    #[inline]
    pub(crate) fn check_lengths(sent: usize, expected: usize) -> Result<()> {
        if sent == expected {
            return Ok(());
        }
        Err(Self::Misuse(format!("a send of {sent} bytes was matched with a receive of {expected} bytes")))
    }

    /// Returns the reason if `outcome` is a rejection, so that the caller can fall back. Other errors stay errors.
    pub(crate) fn rejection_of<T>(outcome: Result<T>) -> Result<Option<String>> {
        match outcome {
            Err(Self::Unsupported(rejection)) => Ok(Some(rejection.reason)),
            other => other.map(|_| None),
        }
    }

    /// Returns another rank's abort or exit if there was one, since that is the likely cause, and otherwise this error.
    pub(crate) fn or_peer_abort(self, group: &bootstrap::Group) -> Self {
        group.pending_abort().map_or(self, Self::Ranks)
    }
}
