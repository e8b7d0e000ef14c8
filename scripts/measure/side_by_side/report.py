"""Writes the output folder."""

import csv
import io
import json
import os
import shlex
import sys
from collections.abc import Iterator

from .cases import CONTESTANTS, FERRY, PAGEABLE, Case, Contestant
from .options import Options
from .results import Results

COLUMNS = "benchmark buffers buffer_num size contestant unit rounds median min max ratio pageable_ratio note"
TUNING = ("UCX_", "OMPI_MCA_", "MPIR_CVAR_", "MV2_", "MVP_", "FERRY_TRANSPORT", "CUDA_VISIBLE_DEVICES")
DIFFERENCES = {
    "floor": "The floor is the best bare mechanism of `ferry limits`. Its ratio is the share of it that ferry reaches.",
    "touch": "`ferry --touch` writes and reads every message inside the timer. No peer does, so it has no ratio.",
    "osu": "OSU's host buffers are pageable. It prints two decimals, so its figures below 1 are coarse.",
    "ucx": "`ucx_perftest` runs `tag_lat` and `tag_bw`, on buffers that UCX allocates. It keeps up to 64 sends "
    "in flight and waits for no reply, where ferry and OSU wait for one after each window.",
    "nvbandwidth": "nvbandwidth is one process. It queues 64 copies between a GPU and pinned memory before it starts "
    "the GPU's clock, so it pays for no submission and no acknowledgement.",
}


def size_name(size: int) -> str:
    shift, unit = next(step for step in [(30, "GiB"), (20, "MiB"), (10, "KiB"), (0, "B")] if size % 2 ** step[0] == 0)
    return f"{size >> shift} {unit}"


def short(value: float) -> str:
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"


def times(ratio: float) -> str:
    """Rounded, but never to 1 from below."""
    return f"{min(ratio, 0.999):.3g}×" if ratio < 1 else f"{ratio:.2f}×"


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def caveat(results: Results, case: Case) -> str:
    shared = "Both ranks share one GPU. " if results.shared_gpu and case.buffers == "D D" else ""
    pinned = ", and their host buffers are pinned unless pageable is asked for" if "H" in case.buffers else ""
    return f"{shared}Our transports leave out what MPI does: they match no tags{pinned}."


def field(options: Options, case: Case) -> list[Contestant]:
    return [who for who in CONTESTANTS if who.sizes(case, options.sizes)]


def cells(options: Options, results: Results) -> str:
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(COLUMNS.split())
    for case in options.cases:
        for who in field(options, case):
            for size in who.sizes(case, options.sizes):
                got = results.spread(case, who, size)
                figures = [got.rounds, got.median, got.low, got.high] if got else [0, None, None, None]
                ratios = [results.ratio(case, ours, who, size) for ours in (FERRY, PAGEABLE)]
                gap = results.gaps.get((case, who))
                lost = gap and (gap.status or not got or got.rounds < results.rounds_done)
                note = "; ".join([str(gap)] * bool(lost) + [caveat(results, case)] * any(ratios))
                numbers = ["" if number is None else f"{number:.9g}" for number in figures + ratios]
                table.writerow(
                    [case.benchmark, case.buffers, case.buffer_num, size, who.title, case.unit, *numbers, note]
                )
    return text.getvalue()


def figure(options: Options, results: Results, case: Case, who: Contestant, size: int) -> str:
    if not (got := results.spread(case, who, size)):
        return "none" if who.sizes(case, [size]) else "no such test"
    rounds = f"; {got.rounds} of {options.rounds} rounds" if got.rounds != results.rounds_done else ""
    return f"{short(got.median)} ({short(got.low)} to {short(got.high)}{rounds})"


def ratios(results: Results, case: Case, who: Contestant, size: int) -> str:
    plain, pageable = (results.ratio(case, ours, who, size) for ours in (FERRY, PAGEABLE))
    return "; ".join(([times(plain)] if plain else []) + ([f"pageable {times(pageable)}"] if pageable else []))


def table(options: Options, results: Results, case: Case, sizes: list[int]) -> Iterator[str]:
    yield row(case.unit, *(title for size in sizes for title in (size_name(size), "ratio")))
    yield "|---" * (1 + 2 * len(sizes)) + "|"
    for who in field(options, case):
        pairs = ((figure(options, results, case, who, size), ratios(results, case, who, size)) for size in sizes)
        yield row(who.title, *(cell for pair in pairs for cell in pair))
    yield f"\n{caveat(results, case)}"


def behind(options: Options, results: Results) -> Iterator[str]:
    for case in options.cases:
        for ours in (FERRY, PAGEABLE):
            for peer in (who for who in field(options, case) if who.is_peer):
                sizes = []
                for size in options.sizes:
                    mine, theirs = results.spread(case, ours, size), results.spread(case, peer, size)
                    if mine and theirs and (results.ratio(case, ours, peer, size) or 1) < 1:
                        sizes.append(size_name(size) if mine.overlaps(theirs) else f"**{size_name(size)}**")
                if sizes:
                    yield f"- {case}, {ours.title} behind {peer.title}: {', '.join(sizes)}"


def gaps(results: Results) -> Iterator[str]:
    cases: dict[tuple[str, str], list[str]] = {}
    for (case, who), gap in results.gaps.items():
        cases.setdefault((who.title, str(gap)), []).append(str(case))
    for (title, reason), names in sorted(cases.items()):
        yield f"- {title}, in {', '.join(names)}: {reason}"


def summary(options: Options, results: Results) -> Iterator[str]:
    variables = [f"{name}={shlex.quote(value)}" for name, value in os.environ.items() if name.startswith(TUNING)]
    yield f"# Side by side\n\n```sh\n{' '.join([*sorted(variables), shlex.join(sys.argv)])}\n```\n"
    if results.status():
        yield "**ferry failed, or could not run a case.** See [what is missing](#missing).\n"
    yield from (f"- {name}: {fact}" for name, fact in sorted(results.facts.items()))
    yield f"\n{results.rounds_done} of {options.rounds} rounds finished. Figures are medians, with their ranges."
    yield "A megabyte is 10^6 bytes. A ratio says how many times as fast as that row ferry is, for a latency too:"
    yield "above 1, ferry is ahead.\n"
    present = {who.program for _, who in results.curves}
    yield from (f"- {text}" for program, text in DIFFERENCES.items() if program in present)
    for case in options.cases:
        yield f"\n## {case}\n"
        yield from table(options, results, case, options.table_sizes)
    yield "\n## Behind a peer\n\nEvery size at which our median is the worse. In bold, the ranges do not overlap.\n"
    yield from list(behind(options, results)) or ["None, where both have a figure."]
    yield "\n## Missing\n"
    yield from list(gaps(results)) or ["No start failed."]


def write(options: Options, results: Results) -> None:
    files = {
        "cells.csv": cells(options, results),
        "summary.md": "\n".join(summary(options, results)) + "\n",
        "ferry.json": json.dumps(results.record, separators=(",", ":")),
    }
    for name, text in files.items():
        draft = options.out / f"{name}.new"
        draft.write_text(text, encoding="utf-8")
        draft.replace(options.out / name)
