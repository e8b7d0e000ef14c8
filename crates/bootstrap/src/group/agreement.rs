//! Checks that ranks agree: on their version, on their options, and on whether a setup step has succeeded.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use super::Group;
use crate::error::{Error, Result};

/// What the ranks compare before anything else. Raise the protocol number whenever a message between ranks changes, so
/// that two builds with the same package version also report the mismatch.
pub(crate) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 10)");

impl Group {
    /// Fails on every rank unless all ranks pass the same (name, value) pairs. `what` names the values in the error
    /// message, for example "options". Collective.
    pub fn require_same(&self, what: &str, values: &[(impl AsRef<str>, impl Display)]) -> Result<()> {
        let ours = values.iter().map(|(name, value)| (name.as_ref().to_owned(), value.to_string()));
        self.reduce_broadcast(ours.collect(), |all| require_equal(what, &all))?
    }

    /// Fails unless all ranks run the same version. Collective. If they differ, this exchange must stay the same in
    /// every release, so that all ranks can report the mismatch: rank 0 gathers the versions and broadcasts the list.
    pub(super) fn require_same_version(&self) -> Result<()> {
        let all =
            self.reduce_broadcast(BTreeMap::from([("ferrybench".to_owned(), VERSION.to_owned())]), |mut all| {
                // The whole list for each of thousands of ranks would be hundreds of megabytes.
                if all.iter().all(|other| *other == all[0]) {
                    all.truncate(1);
                }
                all
            })?;
        require_equal("versions", &all)
    }

    /// Exchanges the outcome of a step with `peer`, which must make the same call, so that both ranks succeed or both
    /// fail. Returns the value in `ours` if the step succeeded on both. Otherwise both ranks get [`Error::Unavailable`]
    /// with the reasons, and the group remains usable.
    pub fn agree<T>(&self, peer: usize, ours: Result<T, impl Display>) -> Result<T> {
        self.agree_within(peer, ours.map_err(|why| why.to_string()), self.receive_timeout())
    }

    /// Works like [`Self::agree`] for all ranks of the group. They get the reason of the lowest rank that failed.
    /// Collective.
    pub fn agree_all<T>(&self, ours: Result<T, impl Display>) -> Result<T> {
        let ours = ours.map_err(|why| why.to_string());
        let reason = self.reduce_broadcast(ours.as_ref().err().cloned(), |all| {
            let (rank, why) = all.iter().enumerate().find_map(|(rank, why)| Some((rank, why.as_ref()?)))?;
            let place = format!("on {} (rank {}), ", self.node(rank).host, self.world_rank(rank));
            Some(if all.iter().all(|other| other.as_ref() == Some(why)) { why.clone() } else { place + why })
        })?;
        reason.map_or(ours, Err).map_err(Error::Unavailable)
    }

    /// Works like [`Self::agree`], with an explicit timeout for the peer's answer.
    pub(super) fn agree_within<T>(&self, peer: usize, ours: Result<T, String>, timeout: Duration) -> Result<T> {
        let failure = ours.as_ref().err().cloned();
        self.send(peer, &failure)?;
        let mut failures = [(self.rank, failure), (peer, self.receive_with_timeout(peer, timeout)?)];
        failures.sort();
        let reasons = match failures {
            [(_, first), (_, second)] if first == second => Vec::from_iter(first),
            _ => Vec::from_iter(failures.into_iter().filter_map(|(rank, why)| {
                Some(format!("on {} (rank {}), {}", self.node(rank).host, self.world_rank(rank), why?))
            })),
        };
        ours.ok().filter(|_| reasons.is_empty()).ok_or_else(|| Error::Unavailable(reasons.join("; and ")))
    }
}

fn require_equal(what: &str, all: &[BTreeMap<String, String>]) -> Result<()> {
    let Some((rank, other)) = all.iter().enumerate().find(|(_, other)| **other != all[0]) else { return Ok(()) };
    let differences = all[0].iter().filter_map(|(name, first)| {
        let second = other.get(name).filter(|second| *second != first)?;
        Some(format!("{name} is {first} on rank 0 and {second} on rank {rank}"))
    });
    let mut differences: Vec<_> = differences.collect();
    // Options that only one rank has are listed only if no shared option differs. They usually just follow from the
    // ranks running different commands.
    if differences.is_empty() {
        for (ours, theirs, owner) in [(&all[0], other, 0), (other, &all[0], rank)] {
            let unshared = ours.keys().filter(|&name| !theirs.contains_key(name));
            differences.extend(unshared.map(|name| format!("only rank {owner} has {name}")));
        }
    }
    let differences = differences.join("; ").replace(char::is_control, " ");
    Err(Error::Usage(format!("the ranks' {what} differ: {differences}")))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::handshake::fuzz::socket_pair;
    use crate::identity::RankIdentity;

    #[test]
    fn a_version_mismatch_names_both_versions() {
        let (ours, mut theirs) = socket_pair();
        writeln!(theirs, r#"{{"Message":{{"from":1,"to":0,"body":{{"ferrybench":"9.9.9"}}}}}}"#).unwrap();
        let error = Group::new(RankIdentity::connected(0, 2, ours), Duration::from_secs(30)).err();
        let expected = format!("the ranks' versions differ: ferrybench is {VERSION} on rank 0 and 9.9.9 on rank 1");
        assert!(matches!(&error, Some(Error::Usage(message)) if *message == expected), "{error:?}");
    }

    #[test]
    fn a_value_that_one_rank_lacks_is_named() {
        let all = ["window", "chunk"].map(|name| [(name.into(), "1".into())].into());
        let error = require_equal("options", &all).unwrap_err().to_string();
        assert_eq!(error, "the ranks' options differ: only rank 0 has window; only rank 1 has chunk");
    }
}
