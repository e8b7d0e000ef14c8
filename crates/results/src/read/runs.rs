//! Converts the runs and the skipped cases of a JSON record into the tables and facts that analysis works on.

use std::sync::Arc;

use itertools::Itertools;

use super::{ceiling, is_figure};
use crate::printed::UNPROVEN;
use crate::record::{Ceiling, Gpu, Mpi, Path, Rank, Record, Row, Run};
use crate::results::Absence;
use crate::table::{Detail, Fact, Facts, Form, Point, Status, Table};
use crate::text::{clean, clean_whole, of_ranks};

/// Returns the suite cases that produced no run. They are attributed to the host of the record's first run.
pub(super) fn absences(record: &Record) -> impl Iterator<Item = Absence> {
    let host = record.runs.first().and_then(|run| facts(run).remove(&Fact::Host));
    record.skipped.iter().map(move |skip| Absence {
        host: host.clone(),
        kind: skip.benchmark,
        buffers: clean(&skip.buffers),
        transport: clean(&skip.transport),
        broke: skip.broke,
        reason: clean(&skip.reason),
    })
}

pub(super) fn table(run: &Run, source: &Arc<str>) -> Table {
    let status = match (&run.not_a_result, run.complete) {
        (Some(_), _) => Status::NotAResult,
        (None, true) => Status::Complete,
        (None, false) => Status::Incomplete,
    };
    let failed = run.rows.iter().any(|row| !row.verification.passed());
    let problems = [("NOT A RESULT", &run.not_a_result), (if failed { "FAILED" } else { "INCOMPLETE" }, &run.error)];
    let problems = problems.into_iter().filter_map(|(word, why)| Some(format!("{word}: {}", why.as_ref()?)));
    let notes = run.notes.iter().map(|note| format!("Note: {note}"));
    let unproven = run.paths().filter(|path| !path.proven).map(|path| format!("Note: {} [{UNPROVEN}]", path.transport));
    let remarks =
        notes.chain(unproven.unique()).chain(run.warnings.iter().map(|warning| format!("Warning: {warning}")));
    Table {
        buffers: Some(clean(&run.buffers)),
        facts: facts(run),
        ceiling: run.ceiling.as_ref().and_then(|Ceiling { link, mb_s }| ceiling(link, *mb_s)),
        status: Some(status),
        problems: problems.map(|text| clean(&text)).collect(),
        remarks: remarks.map(|text| clean(&text)).collect(),
        // Two decimal places, as in the printed table, would round a very low latency by several percent.
        decimals: 4,
        points: run.rows.iter().map(|row| point(run, row)).collect(),
        ..Table::new(source, Form::Record, run.benchmark)
    }
}

/// Converts one row. The paths and the iteration count of the first pair represent all pairs.
fn point(run: &Run, row: &Row) -> Point {
    let percentile = |percent| Some(run.percentile(row, percent)).filter(|&value| is_figure(value));
    let detail = row.pairs.first().map(|pair| Detail {
        paths: pair.paths.each_ref().map(|path| Some(clean(&path.transport))),
        iterations: Some(pair.timing.iterations),
        message_rate: run.message_rate(row).filter(|&rate| is_figure(rate)),
        percentiles: run
            .options
            .percentiles
            .iter()
            .filter_map(|&percent| Some((percent, percentile(percent)?)))
            .collect(),
        deciles: percentile(10.0).zip(percentile(90.0)).map(<[_; 2]>::from),
    });
    Point { size: row.size, value: row.value, passed: Some(row.verification.passed()), detail: detail.map(Box::new) }
}

/// Returns the facts about the hosts, CPUs, GPUs and NICs of the ranks. An unknown fact is an empty string.
pub(super) fn machine_facts(all: &[Rank]) -> [(Fact, String); 12] {
    let gpus = || all.iter().filter_map(|rank| rank.gpu.as_ref());
    let ranks = |text: fn(&Rank) -> Option<&String>| of_ranks(all.iter().filter_map(text));
    let of_gpus = |text: fn(&Gpu) -> Option<&String>| of_ranks(gpus().filter_map(text));
    [
        (Fact::Host, ranks(|rank| Some(&rank.host))),
        (Fact::Kernel, ranks(|rank| Some(&rank.kernel))),
        (Fact::Architecture, ranks(|rank| Some(&rank.architecture))),
        (Fact::Cpu, ranks(|rank| rank.cpu.model.as_ref())),
        (Fact::Binding, all.iter().map(|rank| rank.cpu.to_string()).join(" and ")),
        (Fact::Gpu, of_gpus(|gpu| Some(&gpu.name))),
        // GPUs on different nodes can have the same PCI address, so the UUID is compared too.
        (
            Fact::GpuAddress,
            gpus().unique_by(|gpu| (&gpu.uuid, &gpu.pci_address)).map(|gpu| &gpu.pci_address).join(" and "),
        ),
        (Fact::Driver, of_gpus(|gpu| gpu.driver.as_ref())),
        (Fact::Cuda, of_gpus(|gpu| Some(&gpu.cuda_version))),
        (Fact::Mps, if gpus().any(|gpu| gpu.mps == Some(true)) { "on" } else { "" }.into()),
        (Fact::Gpus, gpus().map(|gpu| gpu.index).join(" and ")),
        (Fact::Adapter, ranks(|rank| Some(&rank.adapter.as_ref()?.name))),
    ]
}

/// Sanitizes facts and drops the empty ones. They are not shortened, because they decide which runs are repeats.
pub(super) fn stated(facts: impl Iterator<Item = (Fact, String)>) -> Facts {
    facts.map(|(fact, text)| (fact, clean_whole(&text))).filter(|(_, text)| !text.is_empty()).collect()
}

fn facts(run: &Run) -> Facts {
    let options = &run.options;
    let or_default = |count: Option<u64>| count.map_or("default".into(), |count| count.to_string());
    let staged = run.paths().any(Path::is_staged);
    let on_host = run.ranks.iter().any(|rank| rank.gpu.is_none());
    let only = |applies: bool, text: String| if applies { text } else { String::new() };
    // `-b` has no effect on a window of one message, unless every message is validated.
    let buffer_num = if options.window > 1 || options.validation { options.buffer_num.as_str() } else { "single" };
    let facts = [
        (Fact::Started, run.started.clone()),
        (Fact::Program, format!("ferrybench {}", run.version)),
        (Fact::Transport, options.transport.clone()),
        (Fact::HostMemory, only(on_host, options.host_memory.clone())),
        (Fact::Window, options.window.to_string()),
        (Fact::BufferNum, buffer_num.into()),
        (Fact::Checked, if options.validation { "all" } else { "sample" }.into()),
        (Fact::Touch, only(options.touch, "on".into())),
        (Fact::Pairs, only(run.benchmark.has_pairs(), (run.ranks.len() / 2).to_string())),
        (Fact::Datatype, options.datatype.clone().unwrap_or_default()),
        (Fact::Mpi, run.mpi.as_ref().map(|mpi| mpi.version.clone()).unwrap_or_default()),
        (Fact::MpiVariables, run.mpi.as_ref().map(Mpi::variables_text).unwrap_or_default()),
        (Fact::Chunk, only(staged, options.chunk.to_string())),
        (Fact::Link, only(staged, options.link.clone())),
        (Fact::Tuning, options.tuning_text()),
        (Fact::Iterations, or_default(options.iterations)),
        (Fact::Warmup, or_default(options.warmup)),
        (Fact::TimePerSize, options.time_per_size_s.map_or("unlimited".into(), |seconds| format!("{seconds} s"))),
    ];
    stated(machine_facts(&run.ranks).into_iter().chain(facts))
}
