//! Connects ranks whose launcher offers neither PMI nor PMIx: plain `srun` and `torchrun`. Every rank derives rank 0's
//! address from a hash of the job's identity.

use std::net::SocketAddr;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::{Meeting, WrongToken, cannot_listen, first_open};
use crate::door::{Door, Token, local_address};
use crate::error::Result;
use crate::launcher::Job;
use crate::seat::Seat;
use crate::secret::JobSecret;
use crate::sockets::resolve;

/// The range of the first derived port. It lies below Linux's default range of ephemeral ports.
const PORTS: std::ops::Range<u16> = 20_000..32_000;
/// How many consecutive ports are tried, in case the first ones are in use.
const SPARE_PORTS: u16 = 8;
/// How long a rank that has no secret tries to report that to the other ranks.
const WITHOUT_SECRET: Duration = Duration::from_secs(3);

impl Meeting<'_> {
    /// Connects the ranks at an address derived from the job's `name`: a Unix socket within one node, and otherwise a
    /// TCP port on one of `hosts`.
    pub(super) fn by_convention(
        &self,
        job: &Job,
        hosts: &[String],
        name: &str,
        launchers_secret: Option<&str>,
    ) -> Result<Seat> {
        let (rank, size) = (job.rank, job.size.unwrap_or(1));
        let number = u64::from_le_bytes(*Sha256::digest(name).first_chunk().expect("a long digest"));
        if job.one_node {
            // The handshake on a Unix socket rejects other users, so this token does not have to be secret.
            let token = self.token.clone().unwrap_or_else(|| Token::new(name));
            let address = local_address(&format!("{number:016x}"));
            return match rank {
                0 => self.admit_all(Door::open(&address, &token).map_err(cannot_listen)?, size, None),
                _ => {
                    Ok(Seat::guest(rank, size, self.knock_until_in(&[address], rank, &token, WrongToken::OtherJob)?.0))
                }
            };
        }
        let first_port = PORTS.start + (number % PORTS.len() as u64) as u16;
        let secret = JobSecret::find(self.token.clone().or(launchers_secret.map(Token::new)), name)?;
        if secret.is_missing() {
            let brief = Self { shell: None, token: None, timeout: self.timeout.min(WITHOUT_SECRET), ..*self };
            // This attempt cannot succeed, but it lets the other ranks fail without waiting for their timeouts.
            let _ = brief.at_derived_port((rank, size), hosts, first_port, &secret);
            return Err(secret.not_shared());
        }
        self.at_derived_port((rank, size), hosts, first_port, &secret)
    }

    fn at_derived_port(
        &self,
        (rank, size): (usize, usize),
        hosts: &[String],
        first_port: u16,
        secret: &JobSecret,
    ) -> Result<Seat> {
        let ports = first_port..first_port + SPARE_PORTS;
        if rank == 0 {
            let door = first_open(ports, |port| Door::open_wide(port, &secret.token)).map_err(cannot_listen)?;
            return self.admit_all(door.of_job(&secret.job_id, size), size, Some(secret));
        }
        let hosts = hosts.iter().map(|host| resolve((&**host, 0), &format!("the job's host {host}")));
        let hosts = hosts.collect::<Result<Vec<_>>>()?.concat();
        let doors = ports.flat_map(|port| hosts.iter().map(move |host| SocketAddr::new(host.ip(), port).into()));
        let (socket, _) = self.knock_until_in(&Vec::from_iter(doors), rank, &secret.token, WrongToken::Ask(secret))?;
        Ok(Seat::guest(rank, size, socket))
    }
}
