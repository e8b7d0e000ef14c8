//! The secret of ranks that take themselves to be on different nodes, and whose launcher has no service.
//! They listen and connect at derived ports, so they need a network of their own.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Instant;

use tempfile::tempdir;

use crate::launched::{task, together};
use crate::support::{Ferry, Finished};

const FILE: &str = ".ferrybench-token";

fn rank(rank: usize, size: usize, home: impl AsRef<Path>) -> Ferry {
    let variables = [("SLURM_STEP_NUM_NODES", "2"), ("FERRY_TOKEN", ""), ("HOME", home.as_ref().to_str().unwrap())];
    task("ferry_mbw_mr -m 1 -i 2", rank, 0, size).with_variables(variables)
}

/// Each has to refuse, well before its deadline.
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
fn a_shared_home_folder_needs_no_set_up() {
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
fn a_secret_of_the_user_or_the_launcher_needs_no_file() {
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
fn home_folders_that_are_not_shared_are_refused_on_every_rank() {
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
