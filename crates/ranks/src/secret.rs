//! The secret of ranks on several nodes whose launcher has no service to pass one through: plain `srun` and `torchrun`.

use std::env;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;
use tempfile::Builder;

use crate::door::Token;
use crate::error::{Error, Result};
use crate::meeting::TOKEN_VARIABLE;

/// In the home folder itself, because sites often put the XDG folders on each node's own disk.
const FILE_NAME: &str = ".ferrybench-token";
/// The length of a random token, which the file holds.
const DIGITS: usize = 32;

/// What one rank has of its job's secret.
pub(crate) struct JobSecret {
    /// Admits a rank. It differs from job to job, so that two jobs of one user cannot join each other.
    pub(crate) token: Token,
    /// Follows from public facts, so it admits nobody. It tells a rank of this job that has another secret from a rank
    /// of another job that uses the same port.
    pub(crate) job_id: Token,
    source: Source,
}

enum Source {
    /// An option, or a variable of the user or the launcher.
    Given,
    File(PathBuf),
    /// There is none, for this reason. The token is then random, and matches no other rank's.
    Missing(String),
}

impl JobSecret {
    /// Uses the `given` secret if there is one, and else the file in the user's home folder.
    pub(crate) fn find(given: Option<Token>, job: &str) -> Result<Self> {
        let (secret, source) = match given.map_or_else(from_home, |secret| Ok((secret, Source::Given))) {
            Ok(found) => found,
            Err(why) => (Token::random()?, Source::Missing(why)),
        };
        Ok(Self { token: Token::new(format!("{} {job}", secret.reveal())), job_id: Token::new(job), source })
    }

    pub(crate) fn is_missing(&self) -> bool {
        matches!(self.source, Source::Missing(_))
    }

    /// The error for ranks that do not all have this secret.
    pub(crate) fn not_shared(&self) -> Error {
        let remedy = format!("set {TOKEN_VARIABLE} to the same random text on every node, or with srun add --mpi=pmi2");
        let why = match &self.source {
            Source::Given => return Error::Usage(format!("the ranks have different secrets; {remedy}")),
            Source::File(path) => format!("not all of them read the same {}", path.display()),
            Source::Missing(why) => why.clone(),
        };
        Error::Unavailable(format!("the ranks have no secret in common, because {why}; {remedy}"))
    }
}

fn from_home() -> std::result::Result<(Token, Source), String> {
    let home = env::home_dir().filter(|home| home.is_absolute()).ok_or("this user has no home folder")?;
    let path = home.join(FILE_NAME);
    let secret = read_or_create(&path).map_err(|error| format!("{} cannot be used: {error}", path.display()))?;
    Ok((secret, Source::File(path)))
}

/// Every rank that does not see the file tries to create it, and all read the one that came first. None waits for the
/// file to appear: an NFS client remembers for up to a minute that a name is absent, unless it changes the folder itself.
fn read_or_create(path: &Path) -> io::Result<Token> {
    match read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => create(path).and_then(|()| read(path)),
        outcome => outcome,
    }
}

/// The file gets its name only once it is complete and on the server. Its mode is 0600 from the start.
fn create(path: &Path) -> io::Result<()> {
    let mut draft = Builder::new().prefix(FILE_NAME).tempfile_in(path.parent().unwrap_or(path))?;
    writeln!(draft, "{}", Token::random().map_err(io::Error::other)?.reveal())?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

fn read(path: &Path) -> io::Result<Token> {
    // Without NONBLOCK, opening a FIFO of that name would wait for ever.
    let file = File::from(rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?);
    let unfit = |why: &str| Err(io::Error::other(format!("{why} (delete it, and the next run makes a new one)")));
    let status = file.metadata()?;
    if status.uid() != geteuid().as_raw() {
        return unfit("it belongs to another user");
    } else if status.mode() & 0o077 != 0 {
        return unfit("other users have access to it");
    }
    let mut bytes = Vec::new();
    file.take(2 * DIGITS as u64).read_to_end(&mut bytes)?;
    match bytes.trim_ascii() {
        digits if digits.len() == DIGITS && digits.iter().all(u8::is_ascii_hexdigit) => {
            Ok(Token::new(String::from_utf8_lossy(digits)))
        }
        _ => unfit("it does not hold a token"),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, chown};
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn ranks_that_start_together_get_one_secret_that_only_the_user_can_read() {
        const RANKS: usize = 16;
        let mut of_all_homes = BTreeSet::new();
        for homes in 1..=10 {
            let (home, start) = (tempfile::tempdir().unwrap(), Barrier::new(RANKS));
            let path = home.path().join(FILE_NAME);
            let rank = || {
                start.wait();
                read_or_create(&path).unwrap().reveal().to_owned()
            };
            thread::scope(|scope| {
                of_all_homes.extend([(); RANKS].map(|()| scope.spawn(rank)).map(|r| r.join().unwrap()))
            });
            assert_eq!(of_all_homes.len(), homes);
            assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
            assert_eq!(fs::read_dir(&home).unwrap().count(), 1, "a draft is left");
        }
    }

    #[test]
    fn a_file_that_is_no_secret_is_refused_and_kept() {
        let home = tempfile::tempdir().unwrap();
        let (path, token) = (home.path().join(FILE_NAME), "0123456789abcdef".repeat(2));
        let refusal = || read_or_create(&path).err().unwrap().to_string();
        for (text, mode, why) in [
            (&*token, 0o640, "other users have access"),
            (&token, 0o602, "other users have access"),
            ("", 0o600, "does not hold a token"),
            ("1234\n", 0o600, "does not hold a token"),
        ] {
            fs::write(&path, text).and_then(|()| fs::set_permissions(&path, Permissions::from_mode(mode))).unwrap();
            assert!(refusal().contains(why), "{}", refusal());
            assert_eq!(fs::read_to_string(&path).unwrap(), text);
        }
        // Only root can give a file away.
        if chown(&path, Some(geteuid().as_raw() + 1), None).is_ok() {
            assert!(refusal().contains("belongs to another user"));
        }
    }

    #[test]
    fn the_token_takes_both_the_secret_and_the_job() {
        let token = |secret, job| JobSecret::find(Some(Token::new(secret)), job).unwrap().token.reveal().to_owned();
        assert_eq!(
            BTreeSet::from([token("a", "1.0"), token("a", "1.0"), token("b", "1.0"), token("a", "1.1")]).len(),
            3
        );
    }
}
