//! Tests of the standard ABI of MPI 5, with the MPICH 5 whose installation prefix is in `FERRY_TEST_MPICH5`.

use std::os::unix::fs::symlink;
use std::{env, fs};

use ferrybench_harness::WorkloadOption;

use super::collectives::collectives;
use super::one_sided::{CREATIONS, one_sided, osu_calls};
use super::{build_library, source};
use crate::support::{BENCHMARKS, launched_by};

fn mpich5() -> String {
    env::var("FERRY_TEST_MPICH5").expect("the prefix of MPICH 5")
}

#[test]
#[ignore = "needs MPICH 5 and scripts/testing/environments/nodes"]
fn every_benchmark_is_checked_over_a_named_libmpi_abi() {
    let (prefix, options) = (mpich5(), "--transport mpi -c -u 1 -i 2 -x 1 -m 0:256K");
    let launcher = format!("{prefix}/bin/mpiexec -launcher ssh -launcher-exec on-node -hosts node-a,node-b -n 2");
    let library = format!("--mpi-library {prefix}/lib/libmpi_abi.so");
    for benchmark in BENCHMARKS.into_iter().chain(["mbw_mr", "multi_lat"]) {
        let run = launched_by(&launcher, &format!("ferry_{benchmark} {options} {library}")).exits(0);
        let run = run.stdout_has("# MPI: MPICH 5.").stdout_has("/libmpi_abi.so.").stdout_has("host node-b");
        assert!(run.rows().len() == 20 && run.rows().iter().all(|row| row.contains(&"Pass")), "{}", run.stdout);
    }
    // The stress test polls requests, whose size differs from that in MPICH's own ABI.
    let line = format!("ferry verify H H --transport mpi -m 0:64K -W 4 --duration 0.2 {library}");
    launched_by(&launcher, &line).exits(0).stdout_has("Cells: 1 passed");
}

#[test]
#[ignore = "needs MPICH 5 and scripts/testing/environments/nodes"]
fn every_collective_is_checked_over_libmpi_abi() {
    let prefix = mpich5();
    for workload in collectives() {
        let in_place = if workload.options.contains(&WorkloadOption::InPlace) { "-l" } else { "" };
        let options = format!("{in_place} -c -i 2 -x 0 -m 100:100 -T all --mpi-library {prefix}/lib/libmpi_abi.so");
        let run = launched_by(&format!("{prefix}/bin/mpiexec -n 2"), &format!("ferry {} {options}", workload.name));
        run.exits(0).stdout_has("/libmpi_abi.so.").stdout_has("Pass");
    }
}

#[test]
#[ignore = "needs MPICH 5 and scripts/testing/environments/nodes"]
fn libmpi_abi_is_the_default_where_the_launcher_has_no_other_library() {
    let (prefix, only_abi) = (mpich5(), tempfile::tempdir().unwrap());
    let [bin, lib] = ["bin", "lib"].map(|name| only_abi.path().join(name));
    fs::create_dir(&bin).and_then(|()| fs::create_dir(&lib)).unwrap();
    for name in ["mpiexec.hydra", "hydra_pmi_proxy"] {
        fs::copy(format!("{prefix}/bin/{name}"), bin.join(name)).unwrap();
    }
    for entry in fs::read_dir(format!("{prefix}/lib")).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if !name.starts_with("libmpi") || name.starts_with("libmpi_abi") {
            symlink(entry.path(), lib.join(name)).unwrap();
        }
    }
    for (prefix, library) in [(only_abi.path().to_str().unwrap(), "/libmpi_abi.so."), (&prefix, "/libmpi.so.12")] {
        let run = launched_by(&format!("{prefix}/bin/mpiexec.hydra -n 2"), "ferry_bw --transport mpi -c -m 8:8 -i 2");
        run.exits(0).stdout_has("# MPI: MPICH 5.").stdout_has(library).stdout_has("Pass");
    }
}

/// Open MPI's `libmpi_abi` links the library that defines Open MPI's own handles. The wrapper is compiled with the
/// header of the standard ABI, so its counts and its error also check the handles against that header.
#[test]
#[ignore = "needs MPICH 5 and scripts/testing/environments/nodes"]
fn the_standard_handles_are_used_even_if_the_library_exports_open_mpis() {
    let (prefix, source) = (mpich5(), source("faulty.c"));
    let symbols = ["comm_world", "errors_return", "char", "int", "float"]
        .map(|name| format!("-Wl,--defsym=ompi_mpi_{name}=ferrybench_stand_in"));
    let paths = [format!("-I{prefix}/include"), format!("-L{prefix}/lib"), format!("-Wl,-rpath,{prefix}/lib")];
    let arguments =
        ["-DMPI_ABI", &source, "-lmpi_abi"].into_iter().chain(symbols.iter().chain(&paths).map(|text| &**text));
    let shim = build_library("cc", "libfaulty-abi.so", &arguments.collect::<Vec<_>>());
    let run = |fault, options: &str| {
        let line = format!("ferry_latency --transport mpi -i 90 -x 10 --mpi-library {shim} {options}");
        launched_by(&format!("{prefix}/bin/mpiexec -n 2"), &line).with_env([("FAULTY_MPI", fault)])
    };
    for (datatype, ints) in [("mpi_int", 116), ("mpi_float", 0)] {
        let calls = format!("rank 1: Send 116, Recv 116, Isend 0, Irecv 0, Waitall 0, of ints {ints};");
        run("count", &format!("-m 8:8 -T {datatype}")).exits(0).stderr_has(&calls);
    }
    run("error", "-m 8K:8K").exits(4).stderr_has("MPI_Send failed with error");
}

/// The wrapper is compiled with the header of the standard ABI, so its trace checks the lock types against that header.
#[test]
#[ignore = "needs MPICH 5 and scripts/testing/environments/nodes"]
fn every_one_sided_benchmark_is_checked_over_the_standard_abi() {
    let (prefix, source) = (mpich5(), source("faulty_one_sided.c"));
    let paths = [format!("-I{prefix}/include"), format!("-L{prefix}/lib"), format!("-Wl,-rpath,{prefix}/lib")];
    let arguments = ["-DMPI_ABI", &source, "-lmpi_abi", &paths[0], &paths[1], &paths[2]];
    let wrapper = build_library("cc", "libfaulty-one-sided-abi.so", &arguments);
    let run = |fault, line: &str| {
        let line = format!("ferry {line} -m 8:8 -i 2 -x 1 --mpi-library {wrapper}");
        launched_by(&format!("{prefix}/bin/mpiexec -n 2"), &line).with_env([("FAULTY_MPI", fault)])
    };
    for (info, creation) in one_sided().zip(CREATIONS.into_iter().cycle()) {
        let synchronization = if info.name == "put_bibw" { "pscw" } else { "lock" };
        let window = if info.name.ends_with("bw") { "-W 2" } else { "" };
        let [calls, _] = osu_calls(info.name, synchronization);
        let traced = run("trace", &format!("{} -w {creation} -s {synchronization} {window}", info.name)).exits(0);
        traced.stderr_has(&format!("rank 0: {creation}{calls} free\n"));
    }
    run("unsupported", "fop_latency").exits(3).stderr_has("does not support this call");
}
