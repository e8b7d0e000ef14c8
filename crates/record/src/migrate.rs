//! Upgrades a record of format 1 to format 2.
//!
//! Format 2 keeps every key of format 1 and adds machine-readable ones, such as the codes of notes. An old file lacks
//! these, so this module derives them from the text of its messages. The phrases here are those of the releases that
//! wrote format 1, so they must not follow later changes of wording.

use std::collections::HashMap;

use crate::cause::{Cause, CauseCode};
use crate::note::{Note, NoteCode, NoteLevel, Notes, REASON_SEPARATOR};
use crate::patterns;
use crate::record::{FORMAT_VERSION, Record};
use crate::run::{PathKind, PathRecord, RankRecord};
use crate::stress::CellOutcome;

patterns! {
    REASON_PREFIX = r"^(?:rank [0-9]+: )?(transport \S+ cannot serve these buffers: )?";
    FITS_IN_CACHE = r"^up to ([0-9]+) B the (?:host )?buffers fit in ";
}

/// Maps a phrase in a note of format 1 to the note's code. The first match decides. Codes that have fields are handled
/// in [`note_code`].
const PHRASES: &[(&str, NoteCode)] = &[
    ("auto falls back to ", NoteCode::PathFallback),
    ("auto stages short messages too", NoteCode::PathFallback),
    ("this runs over TCP, because", NoteCode::PathFallback),
    ("long messages take two copies too", NoteCode::PathFallback),
    ("the profile is ", NoteCode::Configuration),
    ("as ranks share cores, --threshold", NoteCode::Configuration),
    ("short messages go by ", NoteCode::Configuration),
    ("is RDMA in software", NoteCode::SoftwareRdma),
    ("cross no cable", NoteCode::HcaLoopback),
    ("shares no PCIe switch with its GPU", NoteCode::HcaFarFromGpu),
    ("run on real hardware", NoteCode::UntestedPath),
    ("run on one kernel", NoteCode::SharedMachine),
    ("its memory and not a link", NoteCode::SharedGpu),
    ("time-slicing", NoteCode::GpuTimeSliced),
    ("small messages time their turns on it", NoteCode::GpuTimeSliced),
    ("a message is copied once", NoteCode::UnreadMessages),
    ("may never leave the sender's cache", NoteCode::UnreadMessages),
    ("nobody reads the messages", NoteCode::UnreadMessages),
    ("managed buffers are used inside the timer", NoteCode::ManagedAccess),
    ("MPI is not what is measured", NoteCode::MpiNotMeasured),
    ("its runs share their processes", NoteCode::SharedProcesses),
    ("threads of one core", NoteCode::Oversubscribed),
    ("ranks run on ", NoteCode::Oversubscribed),
    ("pairs both ranks are on one node", NoteCode::PairsWithinNodes),
    ("another ferrybench run on", NoteCode::ConcurrentRun),
    ("the mean time is over", NoteCode::NoisyTiming),
    ("had no effect", NoteCode::UnusedOption),
    ("has no effect", NoteCode::UnusedOption),
    ("a fault is planted", NoteCode::FaultInjected),
    ("is emulated", NoteCode::Emulated),
    ("is a test library", NoteCode::Emulated),
    ("is wrapped by a test", NoteCode::Emulated),
];

/// Fills in the fields that format 2 added. It does nothing to a record that already has the current format.
pub fn upgrade(record: &mut Record) {
    if record.format_version != 1 {
        return;
    }
    record.format_version = FORMAT_VERSION;
    for run in &mut record.runs {
        upgrade_common(&mut run.notes, &mut run.ranks);
        // Format 1 had no such key, so it is an annotation that the user has added.
        run.params.clear();
        run.metrics = run.benchmark.pt2pt_metrics().to_vec();
        for row in &mut run.rows {
            row.pairs.iter_mut().flat_map(|pair| &mut pair.paths).for_each(upgrade_path);
            row.metrics = run.benchmark.secondary_values(run.options.window, &row.pairs);
        }
    }
    for cell in record.stress_tests.iter_mut().flat_map(|stress_test| &mut stress_test.cells) {
        upgrade_common(&mut cell.notes, &mut cell.ranks);
        cell.cause = cell.reason.as_ref().map(|reason| cause(reason, cell.outcome != CellOutcome::Skipped));
        cell.path_ranges.iter_mut().for_each(|range| upgrade_path(&mut range.path));
    }
    record.skipped.iter_mut().for_each(|skip| skip.cause = Some(cause(&skip.reason, skip.aborted)));
    record.matrices.iter_mut().for_each(|matrix| upgrade_common(&mut matrix.notes, &mut matrix.ranks));
    record.raw_copies.iter_mut().for_each(|raw_copy| upgrade_common(&mut raw_copy.notes, &mut raw_copy.ranks));
}

/// Returns the code of a note, given its text in the wording of format 1. Any other text gets [`NoteCode::Other`].
pub fn note_code(text: &str) -> NoteCode {
    if let Some(cause) = text.strip_prefix("these are not the best adapters, because ") {
        NoteCode::NicFallback { cause: cause.into() }
    } else if let Some(max_size) = FITS_IN_CACHE.captures(text).and_then(|found| found[1].parse().ok()) {
        NoteCode::FitsInCache { max_size }
    } else if text.starts_with("MPI: ") || text.starts_with("MPI variables: ") {
        NoteCode::Configuration
    } else {
        PHRASES.iter().find(|(phrase, _)| text.contains(phrase)).map_or(NoteCode::Other, |(_, code)| code.clone())
    }
}

/// Returns the kind of one of the transports that format 1 could name.
pub fn path_kind(transport: &str) -> PathKind {
    match transport {
        "shm" => PathKind::SharedMemory,
        "ipc" | "resident" => PathKind::GpuCopy,
        "staged" | "gdrcopy" => PathKind::Staged,
        "gdr" | "verbs" => PathKind::Rdma,
        "tcp" => PathKind::Socket,
        "mpi" => PathKind::Library,
        _ => PathKind::Other,
    }
}

fn cause(reason: &str, aborted: bool) -> Cause {
    let code = if REASON_PREFIX.captures(reason).is_some_and(|prefix| prefix.get(1).is_some()) {
        CauseCode::UnsupportedBuffers
    } else if aborted {
        CauseCode::RuntimeError
    } else if reason.contains("a trial message between") {
        CauseCode::ProbeFailed
    } else {
        CauseCode::Unavailable
    };
    code.with_text(REASON_PREFIX.replace(reason, ""))
}

fn upgrade_path(path: &mut PathRecord) {
    path.kind = path_kind(&path.transport);
}

fn upgrade_common(notes: &mut Notes, ranks: &mut [RankRecord]) {
    let mut coded = Vec::new();
    for Note { level, text, .. } in notes.iter() {
        let note = |level, text: &str| Note { code: note_code(text), level, text: text.into() };
        match (level, text.strip_prefix("Warning: ")) {
            (NoteLevel::NotAResult, _) => coded.extend(text.split(REASON_SEPARATOR).map(|text| note(*level, text))),
            // Raw copy results kept their warnings among the notes.
            (_, Some(warning)) => coded.push(note(NoteLevel::Warning, warning)),
            (_, None) => coded.push(note(*level, text)),
        }
    }
    *notes = Notes(coded);

    // Format 1 could not tell two nodes with the same host name apart.
    let mut nodes = HashMap::new();
    for rank in ranks {
        rank.node = *nodes.entry(rank.host.clone()).or_insert(rank.rank);
    }
}
