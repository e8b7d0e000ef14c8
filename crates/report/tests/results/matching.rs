//! Tests which tables `ferry compare` pools as repeats, and how it matches base results with new ones.

use ferrybench_analysis::compare::Comparison;

use crate::support::{compare, csv, fields, json, osu_table, read, record, try_compare};

/// Returns a CSV with a one-row latency table for each entry, which has the form `host transport host_memory value`.
fn side(tables: &[&str]) -> String {
    let rows = (1..).zip(tables).map(|(number, table)| format!("{number},latency,D H,8,{}\n", table.replace(' ', ",")));
    format!("table,benchmark,buffers,size,host,transport,host_memory,value\n{}", rows.collect::<String>())
}

fn outcomes(comparison: &Comparison) -> Vec<String> {
    fields(&json(comparison)["results"], &["verdict", "name", "base_runs", "new_runs"])
}

#[test]
fn a_lone_transport_matches_another_and_several_match_by_name() {
    let (ipc, staged) = ("a ipc pinned 5", "a staged pinned 50");
    assert_eq!(outcomes(&compare(&side(&[ipc]), &side(&[staged]))), ["regression latency D H staged 1 1"]);
    assert_eq!(
        outcomes(&compare(&side(&[ipc]), &side(&[staged, ipc]))),
        ["ok latency D H ipc 1 1", "new latency D H staged 0 1"]
    );
    assert_eq!(
        outcomes(&compare(&side(&[ipc, staged, ipc]), &side(&[ipc]))),
        ["missing latency D H staged 1 0", "ok latency D H ipc 2 1"]
    );
    let against_osu = compare(&side(&["a mpi  9"]), &side(&[staged, "a auto pinned 5"]));
    assert_eq!(outcomes(&against_osu)[0], "improvement latency D H auto 1 1");
}

#[test]
fn hosts_are_never_pooled() {
    let [a, b, slow_b, c] = ["a auto pinned 5", "b auto pinned 5", "b auto pinned 9", "c auto pinned 5"];
    let expected = ["regression latency D H auto (host b) 1 1", "ok latency D H auto (host a) 1 2"];
    assert_eq!(outcomes(&compare(&side(&[a, b]), &side(&[a, slow_b, a]))), expected);
    for only_host in [a, c] {
        assert_eq!(outcomes(&compare(&side(&[only_host]), &side(&[a, slow_b, a]))), expected);
    }
    let [before, after] = [[a, b], [c, "d auto pinned 5"]].map(|hosts| side(&hosts).replace("2,latency", "2,bw"));
    assert_eq!(
        outcomes(&compare(&before, &after)),
        ["ok latency D H auto (host c) 1 1", "ok bw D H auto (host d) 1 1"]
    );
    let b_has_no_gpu = side(&[a, b]).replace("2,latency,D H", "2,latency,H H");
    assert_eq!(outcomes(&compare(&side(&[c]), &b_has_no_gpu))[0], "missing latency D H auto on b 1 0");
    assert_eq!(outcomes(&compare(&side(&[a, b]), &side(&[a])))[0], "missing latency D H auto (host b) 1 0");
    assert!(try_compare(&side(&[a, b]), &side(&[c])).err().unwrap().starts_with("nothing matches"));
}

#[test]
fn other_settings_are_never_pooled() {
    let both = side(&["a auto pinned 5", "a auto pageable 50"]);
    let expected = ["ok latency D H auto (host memory pinned) 1 1", "ok latency D H auto (host memory pageable) 1 1"];
    assert_eq!(outcomes(&compare(&both, &both)), expected);
}

#[test]
fn a_table_with_fewer_facts_is_matched_with_one_that_has_the_same_facts() {
    let both = side(&["a auto  5", "a auto pageable 50"]);
    let expected = ["ok latency D H auto 1 1", "ok latency D H auto (host memory pageable) 1 1"];
    assert_eq!(outcomes(&compare(&both, &both)), expected);
}

#[test]
fn a_run_saved_in_two_formats_is_one_repeat() {
    for original in [record(|_| ()), osu_table("MPI Latency", [(8, 1.0)]).repeat(2)] {
        let (alone, mut both) = (read(&original), read(csv(&read(&original))));
        both.append(alone.clone());
        both.remove_duplicates();
        let result = json(&Comparison::new(Some(&alone), &both, 5.0, false).unwrap())["results"].take();
        assert_eq!((result.as_array().unwrap().len(), &result[0]["new_runs"]), (1, &result[0]["base_runs"]));
    }
}

#[test]
fn several_tables_of_unknown_buffers_need_their_buffers_named() {
    let unknown = osu_table("MPI-CUDA Latency", [(8, 1.0)]);
    assert!(compare(&unknown, &unknown).passed());
    assert!(try_compare(&unknown, &unknown.repeat(2)).err().unwrap().contains("pass --buffers"));
}

#[test]
fn the_error_for_no_matches_lists_what_each_side_has() {
    let [small, large] = [8, 1024].map(|size| osu_table("MPI Latency", [(size, 1.0)]));
    let error = try_compare(&small, &large).err().unwrap();
    assert_eq!(
        error,
        "nothing matches: the base has latency H H mpi at 8 B; the new side has latency H H mpi at 1 KiB"
    );
    let emulated = record(|run| run["not_a_result"] = "the GPU is emulated".into());
    assert!(try_compare(&record(|_| ()), &emulated).err().unwrap().contains("(not a result)"));
}

#[test]
fn runs_that_differ_late_in_a_long_fact_or_in_mps_or_gpu_model_are_not_repeats() {
    let over_mpi = |tls: &str| {
        record(|run| {
            let mut variables = serde_json::json!({ "UCX_TLS": tls });
            (0..40).for_each(|number| variables[format!("MPIR_CVAR_SETTING_{number}")] = "1".into());
            run["mpi"] = serde_json::json!({ "version": "MPICH", "library": "libmpi.so", "variables": variables });
        })
    };
    let both = over_mpi("rc") + &over_mpi("tcp");
    let named = ["rc", "tcp"].map(|tls| format!("ok bw D H auto (MPI variables … UCX_TLS={tls}) 1 1"));
    assert_eq!(outcomes(&compare(&both, &both)), named);
    assert_eq!(fields(&json(&compare(&over_mpi("rc"), &over_mpi("tcp")))["changes"], &["what"]), ["mpi_variables"]);

    for (field, values) in [("mps", [true.into(), false.into()]), ("name", ["H100".into(), "H200".into()])] {
        let both = values.map(|value: serde_json::Value| record(|run| run["ranks"][0]["gpu"][field] = value)).concat();
        for side in [csv(&read(&both)), both] {
            assert_eq!(fields(&json(&compare(&side, &side))["results"], &["new_runs"]), ["1", "1"], "{field}");
        }
    }
}
