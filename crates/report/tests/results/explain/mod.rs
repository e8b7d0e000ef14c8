//! Tests which anomalies `ferry explain` reports in a latency or bandwidth curve, and that healthy curves have none.

mod logs;

use ferrybench_analysis::explain::{Explanation, footer_lines};
use ferrybench_record::Record;
use ferrybench_report::Report;
use ferrybench_report::tables::osu_table;
use serde_json::{Value, json};

use crate::support::{FORMAT_1, capture_output, latencies, osu_table, read, record, sizes};

fn explain(text: &str) -> String {
    let curves = Explanation::analyze_all(&read(text)).unwrap();
    curves.iter().flat_map(Explanation::lines).map(|line| line + "\n").collect()
}

fn findings(text: &str) -> Vec<String> {
    explain(text).lines().filter_map(|line| Some(line.trim().strip_prefix("Finding: ")?.into())).collect()
}

#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    parts.iter().fold(text, |rest, part| rest.split_once(part).unwrap_or_else(|| panic!("`{part}` in\n{text}")).1);
}

/// Returns the time in microseconds of one message on a link with 1.5 us of latency and 12 GB/s of bandwidth.
fn healthy_time_us(size: usize) -> f64 {
    1.5 + size as f64 / 12_000.0
}

/// Returns an OSU bandwidth table in which a message of each size takes `time` microseconds.
fn bandwidths(time: impl Fn(usize) -> f64) -> String {
    osu_table("MPI-CUDA Bandwidth", sizes().map(|size| (size, size as f64 / time(size))))
}

/// Returns a record of `bw D H`. `row` gives the bandwidth in MB/s and the path for each size.
fn bw_record(row: impl Fn(usize) -> (f64, &'static str), edit: impl FnOnce(&mut Value)) -> String {
    record(|run| {
        let rows = sizes().map(|size| {
            let (mut made, (value, path)) = (run["rows"][0].clone(), row(size));
            (made["size"], made["value"], made["unit"]) = (size.into(), value.into(), "MB/s".into());
            made["pairs"][0]["timing"]["iterations"] = 100.into();
            made["pairs"][0]["paths"][0]["transport"] = path.into();
            made
        });
        run["rows"] = rows.collect();
        (run["benchmark"], run["buffers"], run["options"]["window"]) = ("bw".into(), "D H".into(), 64.into());
        run["options"]["transport"] = "auto".into();
        edit(run);
    })
}

/// Returns rows whose bandwidth grows with the size until it reaches `mb_s`.
fn saturating_at(mb_s: f64) -> impl Fn(usize) -> (f64, &'static str) {
    move |size| (mb_s.min(size as f64 * 2.0), "ipc")
}

fn set_line_rate(run: &mut Value) {
    run["ceiling"] = json!({"link": "GPU 0's PCIe 4.0 x16", "mb_s": 31508.0});
}

#[test]
fn the_fit_recovers_startup_time_and_bandwidth() {
    let text = explain(&latencies(healthy_time_us));
    assert!(text.contains("Fit: start-up 1.50 µs per message; bandwidth 12.0 GB/s"), "{text}");
    let text = explain(&bandwidths(|size| (size as f64 / 24_000.0).max(0.2)));
    assert!(text.contains("start-up 0.200 µs per message of a window; bandwidth 24.0 GB/s"), "{text}");
}

#[test]
fn bibw_far_below_bw_points_to_the_reverse_direction() {
    let one_way = bandwidths(healthy_time_us);
    let both_ways = |share: f64| {
        osu_table(
            "MPI-CUDA Bi-Directional Bandwidth",
            sizes().map(|size| (size, share * size as f64 / healthy_time_us(size))),
        )
    };
    let remark = "at 4194304 B both directions together reach 4.78 GB/s, and bw alone reaches 11.9 GB/s, so the \
        direction from rank 1";
    let text = explain(&(one_way.clone() + &both_ways(0.4)));
    assert!(text.matches(remark).count() == 1 && !text.contains("Finding"), "{text}");
    for others in [both_ways(0.6), one_way.clone() + &both_ways(0.4)] {
        assert!(!explain(&(one_way.clone() + &others)).contains("both directions together"));
    }
}

#[test]
fn a_millisecond_per_device_message_suggests_missing_gpudirect() {
    let email = "On Monday you wrote:\n> > # OSU MPI-CUDA Latency Test v5.3\n\
        > > # Send Buffer on DEVICE (D) and Receive Buffer on DEVICE (D)\n> > # Size Latency (us)\n\
        > > 0 1.29\n> > 1 1290.74\n> > 2 1207.41\n> > 4 1212.52\n> > 8 1216.27\n>\n> Any idea?\n";
    assert_eq!(findings(email), ["a large fixed cost per message, from 1 to 8 B"]);
    let parts = [
        "The network is fine: 0 B takes 1.29 µs. Each device message costs about 1.2 ms",
        "1. The MPI library was built without GPUDirect support",
        "$ mpirun -np 2 ferry_latency -m 8:8 D D",
        "2. The MPI library registers memory for every message",
        "$ mpirun -np 2 strace",
    ];
    assert_in_order(&explain(email), &parts);
    assert!(!explain(email).contains("3. "));
}

#[test]
fn flat_high_device_latency_suggests_time_slicing() {
    let log = osu_table("MPI-CUDA Latency", sizes().map(|size| (size, 154.0 + (size % 7) as f64)));
    assert_eq!(findings(&log), ["a large fixed cost per message, from 1 to 4194304 B"]);
    assert_in_order(
        &explain(&log),
        &["1. Two ranks on one GPU are time-sliced", "Use MPS or a second GPU", "$ nvidia-cuda-mps-control -d && "],
    );
    assert!(!explain(&latencies(|_| 155.0)).contains("are time-sliced"), "host buffers use no GPU");
}

#[test]
fn high_zero_byte_latency_is_not_blamed_on_the_gpu() {
    let text = explain(&osu_table("MPI-CUDA Latency", [0, 1, 2, 4].map(|size| (size, 300.0))));
    assert_in_order(&text, &["Even 0 B takes 300 µs", "1. The messages go over TCP", "2. The ranks share a core"]);
}

#[test]
fn a_cliff_must_persist_and_be_steeper_than_a_protocol_switch() {
    let from_16k = |factor: f64| bandwidths(|size| healthy_time_us(size) * if size >= 16 << 10 { factor } else { 1.0 });
    assert_eq!(findings(&from_16k(6.0)), ["a sharp slowdown between 8192 and 16384 B"]);
    assert_in_order(&explain(&from_16k(6.0)), &["1. The MPI library switches protocol", "-m 8192:16384 D D"]);
    assert_eq!(findings(&from_16k(2.0)), [""; 0]);
    assert_eq!(findings(&latencies(|size| healthy_time_us(size) * if size == 128 { 20.0 } else { 1.0 })), [""; 0]);
}

#[test]
fn a_gradual_collapse_or_a_drop_to_zero_is_a_cliff() {
    let rates = |rate: fn(usize) -> f64| {
        osu_table("MPI-CUDA Bandwidth", sizes().map(|size| (size, rate(size).min(size as f64))))
    };
    let slide = rates(|size| 12_000.0 * 65_536.0 / size.max(65_536) as f64 * if size == 65_536 { 1.01 } else { 1.0 });
    assert_eq!(findings(&slide), ["a sharp slowdown between 65536 and 524288 B"]);
    let lost = rates(|size| if size <= 4096 { 5000.0 } else { 0.0 });
    assert_in_order(&explain(&lost), &["a sharp slowdown between 4096 and 8192 B", "to under 0.00500 MB/s"]);
    let all_lost = osu_table("MPI-CUDA Bandwidth", [(1, 0.0), (2, 0.0), (4, 0.0), (8, 0.01), (16, 0.01)]);
    assert_in_order(&explain(&all_lost), &["start-up over 1.07 ms", "Each message costs over 1.1 ms"]);
}

#[test]
fn a_rendezvous_handshake_or_one_slow_size_is_not_a_cliff() {
    let eager = |size: usize| 0.1 + size as f64 / 12_000.0 + if size >= 4096 { 1.05 } else { 0.0 };
    assert_eq!(findings(&bandwidths(eager)), [""; 0]);
    let text = explain(&latencies(|size| if size == 128 { 40_000.0 } else { healthy_time_us(size) }));
    assert!(text.contains("Note: only 128 B is far slower, at 40.0 ms") && !text.contains("Finding"), "{text}");
}

#[test]
fn zero_byte_latency_is_the_reference_for_fixed_costs_and_network_health() {
    let flat = |empty, time| osu_table("MPI-CUDA Latency", [(0, empty), (1, time), (2, time), (4, time)]);
    assert_in_order(
        &explain(&flat(0.6, 55.0)),
        &["The network is fine", "1. The MPI library was built without GPUDirect"],
    );
    assert_eq!(findings(&flat(1.7, 17.0)), [""; 0]);
    assert_in_order(
        &explain(&flat(300.0, 1500.0)),
        &["Even 0 B takes 300 µs. Each message costs about 1.5 ms", "over TCP"],
    );
    assert_eq!(findings(&osu_table("MPI Latency", [(1, 400.0), (2, 1.2)])), [""; 0]);
}

#[test]
fn small_messages_much_slower_than_large_ones_are_a_finding() {
    let slow =
        |time| osu_table("MPI-CUDA Latency", sizes().map(|size| (size, if size <= 16 << 10 { time } else { 6.5 })));
    let inversion = "small messages slower than large ones, from 1 to 16384 B";
    assert_eq!(findings(&slow(20.0)), [inversion]);
    assert_eq!(findings(&slow(1440.0)), ["a large fixed cost per message, from 1 to 16384 B", inversion]);
    assert_in_order(&explain(&slow(1440.0)), &[inversion, "1. The MPI library registers memory"]);
    assert_eq!(findings(&slow(12.0)), [""; 0]);
}

#[test]
fn noise_on_a_healthy_curve_is_no_finding() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..300 {
        let (step, factor) = (1 << random.usize(6..18), 1.0 + random.f64());
        let noise: Vec<_> = sizes().map(|_| 0.85 + 0.3 * random.f64()).collect();
        let time = |size: usize| {
            healthy_time_us(size) * noise[size.ilog2() as usize] * if size > step { factor.min(1.8) } else { 1.0 }
        };
        for log in [latencies(time), bandwidths(time)] {
            assert_eq!(findings(&log), [""; 0], "{log}");
        }
    }
}

#[test]
fn osu_tables_are_explained_separately_and_ferrybench_repeats_are_pooled() {
    let bad = |size| healthy_time_us(size) * if size >= 4096 { 8.0 } else { 1.0 };
    let log = latencies(healthy_time_us) + &latencies(healthy_time_us) + &latencies(bad);
    assert_eq!(findings(&log).len(), 1);
    assert_in_order(&explain(&log), &["table 3 of file", "Finding: a sharp slowdown"]);
    let runs = [healthy_time_us, healthy_time_us, bad]
        .map(|time| bw_record(|size| (size as f64 / time(size), "ipc"), |_| ()))
        .concat();
    assert!(findings(&runs).is_empty() && explain(&runs).contains("the median of 3 runs in file"));
}

#[test]
fn a_drop_in_a_record_is_attributed_to_a_path_change_or_a_cache() {
    let falling = |short, long| {
        bw_record(move |size| if size <= 8192 { (size as f64 * 2.0, short) } else { (3000.0, long) }, |_| ())
    };
    assert_in_order(
        &explain(&falling("gdr", "staged")),
        &["1. The path switches from gdr to staged", "--transport gdr"],
    );
    let on_one_node = falling("shm", "shm");
    assert!(findings(&on_one_node).is_empty() && explain(&on_one_node).contains("when the buffers exceed a cache"));
    let too_deep = bw_record(|size| (if size <= 8192 { size as f64 * 2.0 } else { 50.0 }, "shm"), |_| ());
    assert_eq!(findings(&too_deep), ["a sharp slowdown between 8192 and 16384 B"]);
}

#[test]
fn bandwidth_is_compared_with_the_recorded_line_rate() {
    let text = explain(&bw_record(saturating_at(25_000.0), set_line_rate));
    assert!(
        text.contains("Reached: 79% of the 31.5 GB/s that GPU 0's PCIe 4.0 x16 carries") && !text.contains("Finding")
    );
    assert_eq!(
        findings(&bw_record(saturating_at(6000.0), set_line_rate)),
        ["bandwidth far below the line rate, at 4194304 B"]
    );
    let above = ["bandwidth above the line rate, from 32768 to 4194304 B"];
    assert_eq!(findings(&bw_record(saturating_at(50_000.0), set_line_rate)), above);
    let both_ways = bw_record(saturating_at(50_000.0), |run| {
        set_line_rate(run);
        run["benchmark"] = "bibw".into();
    });
    assert!(findings(&both_ways).is_empty() && explain(&both_ways).contains("79% of the 63.0 GB/s"));
    let short = bw_record(saturating_at(6000.0), |run| {
        set_line_rate(run);
        run["rows"].as_array_mut().unwrap().truncate(16);
    });
    assert!(findings(&short).is_empty() && findings(&bw_record(saturating_at(6000.0), |_| ())).is_empty());
}

#[test]
fn small_messages_are_not_compared_with_the_line_rate() {
    let first = |sizes: usize, mb_s| {
        bw_record(saturating_at(mb_s), |run| {
            set_line_rate(run);
            run["rows"].as_array_mut().unwrap().truncate(sizes);
        })
    };
    for short in [first(1, 25_000.0), first(12, 25_000.0), first(20, 6000.0)] {
        let text = explain(&short);
        assert!(
            !text.contains("Reached") && text.contains("Not judged: the percentage of the line rate of GPU 0's"),
            "{text}"
        );
        assert_eq!(footer_lines(&serde_json::from_str::<Record>(&short).unwrap().runs[0]), [""; 0]);
    }
    for long_or_full in [first(21, 12_000.0), first(16, 25_000.0)] {
        let text = explain(&long_or_full);
        assert!(text.contains("Reached: ") && !text.contains("Not judged"), "{text}");
    }
}

#[test]
fn the_printed_table_the_record_and_the_report_have_the_same_findings() {
    let text = bw_record(saturating_at(6000.0), set_line_rate);
    let mut record: Record = serde_json::from_str(&text).unwrap();
    ferrybench_record::migrate::upgrade(&mut record);
    let run = &record.runs[0];
    let rows = run.rows.iter().map(|row| osu_table::row(run, row, false));
    let lines = osu_table::header_lines(run, &[])
        .into_iter()
        .chain(osu_table::headings(run, false))
        .chain(rows)
        .chain(footer_lines(run));
    let table: String = lines.map(|line| line + "\n").collect();
    assert_in_order(
        &table,
        &["# Ceiling: 31508 MB/s", "\n4194304 ", "\n# Reached: 19% of", "\n# Finding: bandwidth far below"],
    );
    assert_eq!(findings(&table), findings(&text));
    let page = capture_output(|out| Report::new(&[("file", &read(&text))], None).unwrap().write_html(out));
    assert_in_order(
        &page,
        &["19% of the 31.5 GB/s", "<h2>Findings</h2>", "bandwidth far below", "<code>ferry doctor</code>"],
    );
}

#[test]
fn invalid_measurements_are_not_judged_but_corruption_is_reported() {
    assert_in_order(
        &explain(FORMAT_1),
        &["Finding: wrong data, at ", "ferry verify", "Not judged: it is not a valid measurement"],
    );
    let brief = bw_record(saturating_at(6000.0), |run| {
        set_line_rate(run);
        run["rows"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|row| row["pairs"][0]["timing"]["iterations"] = 2.into());
    });
    assert!(findings(&brief).is_empty() && explain(&brief).contains("at least 10 iterations"));
}

#[test]
fn input_text_never_reaches_a_suggested_command() {
    let text = explain(&bw_record(
        |size| if size <= 8192 { (size as f64 * 2.0, "$(x)") } else { (3000.0, "staged") },
        |run| (run["buffers"], run["options"]["transport"]) = ("D; y".into(), "`z`".into()),
    ));
    let commands: Vec<_> = text.lines().filter_map(|line| line.trim().strip_prefix("$ ")).collect();
    assert!(
        commands.len() > 1 && !commands.concat().contains(['$', '`']) && !commands.concat().contains("; y"),
        "{text}"
    );
}
