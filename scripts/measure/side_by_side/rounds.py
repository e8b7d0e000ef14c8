"""Schedules the runs of each round, and holds the main function."""

import signal
import sys
import time
from typing import TypeVar

from . import ferry_runs, mps, reference_tools, report
from .cases import PROGRAMS, RAW_COPY, Case, NoResult, Program
from .options import Options, parse
from .processes import JobFactory
from .results import Results

T = TypeVar("T")


def rotated(items: list[T], steps: int) -> list[T]:
    steps %= len(items) or 1
    return items[steps:] + items[:steps]


class Comparison:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.results = Results()
        for case in options.cases:
            for program in report.programs_for(options, case):
                if program.name in options.skip or program.kind in options.skip:
                    self.results.add_failure(case, program, NoResult("left out by --skip", permanent=True))
                elif program.mps and not options.mps:
                    self.results.add_failure(case, program, NoResult("runs only with --mps", permanent=True))

    def schedule(self, group: list[Program]) -> list[tuple[Case, Program]]:
        """Returns the runs of the programs in `group` for this round, case by case.

        A different program goes first in each round. Those that have failed permanently are left out.
        """
        schedule = []
        for case in self.options.cases:
            programs = [
                program
                for program in report.programs_for(self.options, case)
                if not self.results.has_failed_permanently(case, program)
            ]
            schedule += [
                (case, program)
                for program in rotated([program for program in programs if program in group], self.results.rounds_done)
            ]
        return schedule

    def log_progress(self, text: str) -> None:
        line = f"round {self.results.rounds_done + 1}: {text}"
        print(line, file=sys.stderr)
        with (self.options.out / "log.txt").open("a", encoding="utf-8") as log:
            print(f"## {line}\n", file=log)

    def measure(self, jobs: JobFactory, case: Case, program: Program, daemon: mps.Daemon | None = None) -> None:
        start, sizes, outcome = time.monotonic(), program.sizes(case, self.options.sizes), ""
        try:
            if program.is_reference_tool:
                curve = reference_tools.RUN[program.kind](jobs, self.results.facts, case, sizes)
            else:
                curve = ferry_runs.benchmark(jobs, self.results, program.kind, case)
            if daemon:
                daemon.check_used()
            self.results.add(case, program, curve, sizes)
        except NoResult as reason:
            self.results.add_failure(case, program, reason)
            outcome = f", {reason}"
        self.log_progress(f"{case}, {program.title}: {time.monotonic() - start:.1f} s{outcome}")

    def fail_all(self, schedule: list[tuple[Case, Program]], reason: NoResult) -> None:
        self.log_progress(f"{schedule[0][1].title}: {reason}")
        for case, program in schedule:
            self.results.add_failure(case, program, reason)

    def run_without_mps(self) -> None:
        with mps.without_mps(self.options) as jobs:
            for case, program in self.schedule(
                [program for program in PROGRAMS if not program.mps and program != RAW_COPY]
            ):
                self.measure(jobs, case, program)

    def run_raw_copies(self) -> None:
        if not (schedule := self.schedule([RAW_COPY])):
            return
        try:
            with mps.without_mps(self.options) as jobs:
                raw_copies = ferry_runs.raw_copies(jobs, self.results)
        except NoResult as reason:
            self.fail_all(schedule, reason)
        else:
            for case, program in schedule:
                self.results.add(case, program, raw_copies.get(case, {}), self.options.sizes)

    def run_under_mps(self) -> None:
        """Runs the reference tools under MPS, and then stops the daemon so that it does not hold the GPU."""
        if not (schedule := self.schedule([program for program in PROGRAMS if program.mps])):
            return
        try:
            with mps.under_mps(self.options) as daemon:
                for case, program in schedule:
                    self.measure(daemon.clients, case, program, daemon)
        except NoResult as reason:
            self.fail_all(schedule, reason)

    def run(self) -> None:
        for number in range(self.options.rounds):
            for part in rotated([self.run_without_mps, self.run_raw_copies, self.run_under_mps], number):
                part()
            self.results.rounds_done += 1
            report.write(self.options, self.results)


def main() -> int:
    comparison = Comparison(parse())
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        comparison.run()
    except (KeyboardInterrupt, mps.ServerStillRunning) as error:
        report.write(comparison.options, comparison.results)
        print(f"error: cut short: {str(error) or 'interrupted'}", file=sys.stderr)
        return comparison.results.status() or ferry_runs.RUNTIME_ERROR
    finally:
        print(comparison.options.out / "summary.md")
    return comparison.results.status()
