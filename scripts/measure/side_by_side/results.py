"""The figures so far, and their ratios."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from .cases import FERRY, PAGEABLE, Case, Contestant, Curve, NoFigures


@dataclass(frozen=True)
class Spread:
    rounds: int
    median: float
    low: float
    high: float

    def overlaps(self, other: "Spread") -> bool:
        return self.low <= other.high and other.low <= self.high


@dataclass
class Results:
    rounds_done: int = 0
    curves: dict[tuple[Case, Contestant], list[Curve]] = field(default_factory=dict)
    gaps: dict[tuple[Case, Contestant], NoFigures] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    shared_gpu: bool = False
    record: dict[str, Any] = field(default_factory=lambda: {"format": "ferrybench", "format_version": 1, "runs": []})

    def keep(self, record: dict[str, Any]) -> None:
        """Merges one of ferry's records into that of the whole run."""
        self.record["runs"] += [{**run, "repeat": self.rounds_done + 1} for run in record.get("runs", [])]
        if "floors" in record:
            self.record.setdefault("floors", []).extend(record["floors"])

    def add(self, case: Case, who: Contestant, curve: Curve, sizes: list[int]) -> None:
        # A figure that was rounded to 0 is no figure.
        kept = {size: curve[size] for size in sizes if curve.get(size, 0) > 0}
        self.curves.setdefault((case, who), []).append(kept)
        if missing := [str(size) for size in sizes if size not in kept]:
            self.miss(case, who, NoFigures(f"no figure at {', '.join(missing)} B" if kept else "no figure at any size"))

    def miss(self, case: Case, who: Contestant, why: NoFigures) -> None:
        """Keeps the gravest reason, where 1, for wrong data, is graver than any other status."""
        old = self.gaps.get((case, who), why)
        self.gaps[case, who] = max(why, old, key=lambda gap: (gap.status == 1, gap.status))
        self.gaps[case, who].lasting = why.lasting

    def is_given_up(self, case: Case, who: Contestant) -> bool:
        return (case, who) in self.gaps and self.gaps[case, who].lasting

    def status(self) -> int:
        statuses = [gap.status for gap in self.gaps.values()]
        return 1 if 1 in statuses else max(statuses, default=0)

    def spread(self, case: Case, who: Contestant, size: int) -> Spread | None:
        values = [curve[size] for curve in self.curves.get((case, who), []) if size in curve]
        return Spread(len(values), statistics.median(values), min(values), max(values)) if values else None

    def ratio(self, case: Case, ours: Contestant, other: Contestant, size: int) -> float | None:
        """How many times as fast ours is, by the medians, if the two are held against each other."""
        if not {FERRY: other.is_peer or other.program == "floor", PAGEABLE: other.program == "osu"}[ours]:
            return None
        mine, theirs = self.spread(case, ours, size), self.spread(case, other, size)
        if not mine or not theirs:
            return None
        return theirs.median / mine.median if case.is_latency else mine.median / theirs.median
