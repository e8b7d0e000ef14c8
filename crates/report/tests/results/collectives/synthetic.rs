//! Builds the run of a collective from given times, and prints it as the benchmark does.

use ferrybench_record::{Benchmark, BenchmarkFamily, Metric, Run};
use ferrybench_report::tables::osu_table;
use serde_json::{Value, json};

const RANKS_PER_NODE: usize = 8;

/// Returns a complete run on GPUs with 8 ranks on each node. `latency` gives the mean time at a size, in microseconds.
/// The ranks' times rise evenly from 90% to 110% of it.
pub(crate) fn run(name: &str, ranks: usize, latency: impl Fn(usize) -> f64) -> Run {
    let benchmark = Benchmark::known(name).unwrap();
    let is_nonblocking = benchmark.family() == BenchmarkFamily::NonblockingCollective;
    let values = |size: usize| {
        let (time, bytes) = (latency(size), size as f64);
        let own = [(Metric::LATENCY, time), (Metric::MIN_LATENCY, 0.9 * time), (Metric::MAX_LATENCY, 1.1 * time)];
        let parts = [
            (Metric::OVERALL, 1.75),
            (Metric::COMPUTE, 1.0),
            (Metric::INIT, 0.25),
            (Metric::TEST, 0.0),
            (Metric::WAIT, 0.5),
        ];
        let parts = parts.map(|(metric, share)| (metric, share * time)).into_iter().filter(|_| is_nonblocking);
        let rates = [(Metric::ALGBW, bytes / time), (Metric::BUSBW, 1.5 * bytes / time)]
            .into_iter()
            .filter(|_| benchmark.has_size());
        parts.chain(own).chain(is_nonblocking.then_some((Metric::OVERLAP, 25.0))).chain(rates).collect::<Vec<_>>()
    };
    let row = |size: usize| {
        let (values, time) = (values(size), latency(size));
        let mean_us: Vec<_> =
            (0..ranks).map(|rank| (time * (900.0 + 200.0 * rank as f64 / (ranks - 1) as f64)).round() / 1e3).collect();
        json!({
            "size": size, "value": values[0].1, "unit": "us", "warmup": 10, "pairs": [],
            "metrics": values[1..].iter().map(|(metric, value)| (metric.key.clone(), *value)).collect::<Value>(),
            "rank_times": {"iterations": 128, "mean_us": mean_us, "percentiles": {"50": time, "99": 2.0 * time}},
            "verification": {"messages_moved": 1, "messages_checked": 1, "bytes_checked": size, "mismatches": []},
        })
    };
    let sizes: Vec<usize> = if benchmark.has_size() { (0..=20).map(|power| 1 << power).collect() } else { vec![0] };
    let run = json!({
        "version": "0.1.0", "benchmark": name, "params": {"ranks": ranks.to_string()}, "buffers": "D D", "repeat": 1,
        "metrics": values(1).into_iter().map(|(metric, _)| metric).collect::<Vec<_>>(),
        "started": "2026-01-01T00:00:00Z", "complete": true, "error": null, "not_a_result": null,
        "options": {
            "min_size": 1, "max_size": 1 << 20, "window": 1, "buffer_num": "single", "validation": false, "validation_warmup": 5,
            "percentiles": [], "datatype": benchmark.has_size().then_some("MPI_CHAR"), "transport": "mpi", "chunk": 1,
            "link": "shm", "host_memory": "pageable", "require": [], "timeout_s": 60.0, "seed": 1,
        },
        "mpi": {"version": "Open MPI v5.0.3", "library": "libmpi.so.40", "variables": {}},
        "ranks": (0..ranks).map(rank).collect::<Value>(),
        "rows": sizes.into_iter().map(row).collect::<Value>(),
    });
    serde_json::from_value(run).unwrap()
}

fn rank(rank: usize) -> Value {
    let (node, local) = (rank / RANKS_PER_NODE, rank % RANKS_PER_NODE);
    json!({
        "rank": rank, "host": format!("node{node:04}"), "node": rank - local, "kernel": "6.8.0-45-generic",
        "architecture": "x86_64", "memory": "device",
        "cpu": {"model": "Intel(R) Xeon(R) Platinum 8480C", "id": 14 * local, "core": 14 * local, "socket": local / 4, "cache_bytes": 110100480},
        "gpu": {
            "index": local, "name": "NVIDIA H200", "uuid": format!("GPU-{rank:036}"), "pci_address": format!("0000:{local:02}:00.0"),
            "memory_bytes": 150109880320_u64, "cache_bytes": 52428800, "driver": "570.86.15", "cuda_version": "12.8", "mps": false,
        },
    })
}

/// Returns a latency in microseconds that has a start-up cost and then grows with the size.
pub(crate) fn healthy(size: usize) -> f64 {
    12.0 + size as f64 / 8192.0
}

/// Returns the table that the benchmark prints. `is_full` adds the columns of `-f`.
pub(crate) fn printed(run: &Run, is_full: bool) -> String {
    let rows = run.rows.iter().map(|row| osu_table::row(run, row, is_full));
    let lines = osu_table::header_lines(run, &[]).into_iter().chain(osu_table::headings(run, is_full)).chain(rows);
    lines.map(|line| line + "\n").collect()
}
