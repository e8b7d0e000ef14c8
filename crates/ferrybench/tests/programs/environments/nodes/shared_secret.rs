//! Tests of the shared secret that authenticates ranks on different nodes when the launcher has no PMI service.
//!
//! The tests run on one node, and set Slurm variables that describe two. The ranks listen and connect on TCP ports that
//! they derive from the job, so these tests need their own network namespace.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Instant;

use tempfile::tempdir;

use crate::bootstrap::launcher_variables::{run_tasks, slurm_task};
use crate::support::{FinishedCommand, TestCommand};

const TOKEN_FILE: &str = ".ferrybench-token";

/// Builds one task of a simulated two-node job step, with the given home directory and no `FERRY_TOKEN`.
fn rank(rank: usize, size: usize, home: impl AsRef<Path>) -> TestCommand {
    let variables = [("SLURM_STEP_NUM_NODES", "2"), ("FERRY_TOKEN", ""), ("HOME", home.as_ref().to_str().unwrap())];
    slurm_task("ferry_mbw_mr -m 1 -i 2", rank, 0, size).with_env(variables)
}

/// Runs the ranks, and asserts that each exits with `code` and asks for `FERRY_TOKEN` well before its timeout.
fn assert_all_rejected<const N: usize>(code: i32, ranks: [TestCommand; N]) -> [FinishedCommand; N] {
    let began = Instant::now();
    let running = ranks.map(TestCommand::start);
    let finished = running.map(|rank| rank.finish().assert_exit_code(Some(code)).fails_with("set FERRY_TOKEN"));
    assert!(began.elapsed().as_secs() < 50, "a rank has waited for its deadline");
    finished
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_shared_home_directory_needs_no_setup() {
    let home = tempdir().unwrap();
    let secrets = [(); 2].map(|()| {
        let run = run_tasks(0, [0, 1, 2, 3].map(|number| rank(number, 4, &home)));
        let secret = fs::read_to_string(home.path().join(TOKEN_FILE)).unwrap();
        assert!(!run.stderr.contains("FERRY_TOKEN") && !(run.stdout + &run.stderr).contains(secret.trim()));
        secret
    });
    assert_eq!(secrets[0], secrets[1]);
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_secret_from_the_user_or_the_launcher_needs_no_file() {
    let home = tempdir().unwrap();
    for name in ["FERRY_TOKEN", "PMI_SHARED_SECRET"] {
        let with = |number, secret| rank(number, 2, &home).with_env([(name, secret)]);
        run_tasks(0, [with(0, "1234"), with(1, "1234")]);
        assert_all_rejected(2, [with(0, "1234"), with(1, "5678")]);
    }
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn unshared_home_directories_are_rejected_on_every_rank() {
    let homes = [tempdir().unwrap(), tempdir().unwrap()];
    for run in assert_all_rejected(3, [0, 1, 2, 3].map(|number| rank(number, 4, &homes[number / 2]))) {
        run.stderr_has("they do not all read the same");
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_rank_without_a_usable_file_says_why_and_the_other_does_not_wait() {
    let (private_home, readable_home) = (tempdir().unwrap(), tempdir().unwrap());
    let file = readable_home.path().join(TOKEN_FILE);
    fs::write(&file, "0".repeat(32)).and_then(|()| fs::set_permissions(&file, Permissions::from_mode(0o644))).unwrap();
    let [first, _] = assert_all_rejected(3, [rank(0, 2, &readable_home), rank(1, 2, &private_home)]);
    first.stderr_has("other users have access to it");
    let [_, second] = assert_all_rejected(3, [rank(0, 2, &private_home), rank(1, 2, "/no/such/folder")]);
    second.stderr_has("/no/such/folder/.ferrybench-token cannot be used");
    assert_all_rejected(3, [rank(0, 2, "/no/such/folder")]);
}
