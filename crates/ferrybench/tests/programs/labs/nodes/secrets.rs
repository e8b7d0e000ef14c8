//! Tests of the shared secret that authenticates ranks on different nodes when the launcher has no PMI service.
//!
//! The Slurm variables only claim that there are two nodes. The ranks listen and connect on TCP ports that they derive
//! from the job, so these tests need their own network namespace.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Instant;

use tempfile::tempdir;

use crate::launched::{task, together};
use crate::support::{Ferry, Finished};

const FILE: &str = ".ferrybench-token";

/// Builds one task of a simulated two-node job step, with the given home directory and no `FERRY_TOKEN`.
fn rank(rank: usize, size: usize, home: impl AsRef<Path>) -> Ferry {
    let variables = [("SLURM_STEP_NUM_NODES", "2"), ("FERRY_TOKEN", ""), ("HOME", home.as_ref().to_str().unwrap())];
    task("ferry_mbw_mr -m 1 -i 2", rank, 0, size).with_variables(variables)
}

/// Runs the ranks, and asserts that each exits with `code` and asks for `FERRY_TOKEN` well before its timeout.
fn refused<const N: usize>(code: i32, ranks: [Ferry; N]) -> [Finished; N] {
    let mut began = None;
    let running = ranks.map(|rank| {
        let running = if began.is_none() { rank.start() } else { rank.start_beside() };
        began.get_or_insert_with(Instant::now);
        running
    });
    let finished = running.map(|rank| rank.finish().exited(Some(code)).refuses("set FERRY_TOKEN"));
    assert!(began.unwrap().elapsed().as_secs() < 50, "a rank has waited for its deadline");
    finished
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
fn a_shared_home_directory_needs_no_setup() {
    let home = tempdir().unwrap();
    let secrets = [(); 2].map(|()| {
        let run = together(0, [0, 1, 2, 3].map(|number| rank(number, 4, &home)));
        let secret = fs::read_to_string(home.path().join(FILE)).unwrap();
        assert!(!run.stderr.contains("FERRY_TOKEN") && !(run.stdout + &run.stderr).contains(secret.trim()));
        secret
    });
    assert_eq!(secrets[0], secrets[1]);
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
fn a_secret_from_the_user_or_the_launcher_needs_no_file() {
    let home = tempdir().unwrap();
    for name in ["FERRY_TOKEN", "PMI_SHARED_SECRET"] {
        let with = |number, secret| rank(number, 2, &home).with_variables([(name, secret)]);
        together(0, [with(0, "1234"), with(1, "1234")]);
        refused(2, [with(0, "1234"), with(1, "5678")]);
    }
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
fn unshared_home_directories_are_rejected_on_every_rank() {
    let homes = [tempdir().unwrap(), tempdir().unwrap()];
    for run in refused(3, [0, 1, 2, 3].map(|number| rank(number, 4, &homes[number / 2]))) {
        run.says("not all of them read the same");
    }
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
fn a_rank_without_a_usable_file_says_why_and_the_other_does_not_wait() {
    let (sound, readable) = (tempdir().unwrap(), tempdir().unwrap());
    let file = readable.path().join(FILE);
    fs::write(&file, "0".repeat(32)).and_then(|()| fs::set_permissions(&file, Permissions::from_mode(0o644))).unwrap();
    let [first, _] = refused(3, [rank(0, 2, &readable), rank(1, 2, &sound)]);
    first.says("other users have access to it");
    let [_, second] = refused(3, [rank(0, 2, &sound), rank(1, 2, "/no/such/folder")]);
    second.says("/no/such/folder/.ferrybench-token cannot be used");
    refused(3, [rank(0, 2, "/no/such/folder")]);
}
