//! The shared secret of a run, and the HMAC-SHA256 proofs with which a rank shows that it has the secret.

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::error::{Error, Result};

pub(super) type Nonce = [u8; 16];
pub(super) type Proof = [u8; 32];

/// The secret that a rank needs to connect to another. The handshake sends only proofs of it, never the secret itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Token(String);

pub(super) fn random_nonce() -> Result<Nonce> {
    let mut bytes = Nonce::default();
    getrandom::fill(&mut bytes).map_err(|error| Error::Unavailable(format!("cannot get random bytes: {error}")))?;
    Ok(bytes)
}

impl Token {
    /// Creates a token from the given text, such as the value of `--token`.
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// Creates a token of 128 random bits, written as 32 hexadecimal digits.
    pub fn random() -> Result<Self> {
        Ok(Self(format!("{:032x}", u128::from_le_bytes(random_nonce()?))))
    }

    /// Returns the secret as plain text.
    pub fn expose_secret(&self) -> &str {
        &self.0
    }

    /// Returns the proof that the side called `role` has the token. The proof is valid only for this `transcript`.
    pub(super) fn prove(&self, role: &str, transcript: &[u8]) -> Proof {
        self.mac(role, transcript).finalize().into_bytes().into()
    }

    pub(super) fn verify(&self, role: &str, transcript: &[u8], proof: &[u8]) -> bool {
        self.mac(role, transcript).verify_slice(proof).is_ok()
    }

    fn mac(&self, role: &str, transcript: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(self.0.as_bytes()).expect("HMAC takes a key of any length");
        mac.chain_update(role).chain_update(transcript)
    }
}
