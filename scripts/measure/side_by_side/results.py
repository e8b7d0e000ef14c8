"""Collects the results of all rounds, and computes their statistics and ratios."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

from .cases import FERRY, PAGEABLE, Case, Curve, NoResult, Program


@dataclass(frozen=True)
class Statistics:
    rounds: int
    median: float
    low: float
    high: float

    def overlaps(self, other: "Statistics") -> bool:
        return self.low <= other.high and other.low <= self.high


@dataclass
class Results:
    rounds_done: int = 0
    curves: dict[tuple[Case, Program], list[Curve]] = field(default_factory=dict)
    failures: dict[tuple[Case, Program], NoResult] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    shared_gpu: bool = False
    record: dict[str, Any] = field(default_factory=lambda: {"format": "ferrybench", "format_version": 1, "runs": []})

    def merge_record(self, record: dict[str, Any]) -> None:
        """Appends the runs and raw copy results of one ferrybench record to the combined record."""
        self.record["format_version"] = record["format_version"]
        self.record["runs"] += [{**run, "repeat": self.rounds_done + 1} for run in record.get("runs", [])]
        if "floors" in record:
            self.record.setdefault("floors", []).extend(record["floors"])

    def add(self, case: Case, program: Program, curve: Curve, sizes: list[int]) -> None:
        # A value that a program has rounded to 0 is not usable.
        kept = {size: curve[size] for size in sizes if curve.get(size, 0) > 0}
        self.curves.setdefault((case, program), []).append(kept)
        if missing := [str(size) for size in sizes if size not in kept]:
            self.add_failure(
                case, program, NoResult(f"no result at {', '.join(missing)} B" if kept else "no result at any size")
            )

    def add_failure(self, case: Case, program: Program, reason: NoResult) -> None:
        """Keeps the most serious failure of a program in a case. Status 1, wrong data, outranks every other."""
        old = self.failures.get((case, program), reason)
        self.failures[case, program] = max(reason, old, key=lambda failure: (failure.status == 1, failure.status))
        self.failures[case, program].permanent = reason.permanent

    def has_failed_permanently(self, case: Case, program: Program) -> bool:
        return (case, program) in self.failures and self.failures[case, program].permanent

    def status(self) -> int:
        """Returns the exit code of the script."""
        statuses = [failure.status for failure in self.failures.values()]
        return 1 if 1 in statuses else max(statuses, default=0)

    def statistics(self, case: Case, program: Program, size: int) -> Statistics | None:
        values = [curve[size] for curve in self.curves.get((case, program), []) if size in curve]
        return Statistics(len(values), median(values), min(values), max(values)) if values else None

    def ratio(self, case: Case, ours: Program, other: Program, size: int) -> float | None:
        """Returns the speed of `ours` as a multiple of that of `other`, by their medians, if the two are comparable."""
        if not {FERRY: other.is_reference_tool or other.kind == "floor", PAGEABLE: other.kind == "osu"}[ours]:
            return None
        mine, theirs = self.statistics(case, ours, size), self.statistics(case, other, size)
        if not mine or not theirs:
            return None
        return theirs.median / mine.median if case.is_latency else mine.median / theirs.median
