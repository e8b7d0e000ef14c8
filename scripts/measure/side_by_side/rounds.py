"""Who runs when."""

import signal
import sys
import time
from typing import TypeVar

from . import mps, ours, peers, report
from .cases import CONTESTANTS, FLOOR, Case, Contestant, NoFigures
from .options import Options, parse
from .processes import Starter
from .results import Results

T = TypeVar("T")


def rotated(items: list[T], steps: int) -> list[T]:
    steps %= len(items) or 1
    return items[steps:] + items[:steps]


class Contest:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.results = Results()
        for case in options.cases:
            for who in report.field(options, case):
                if who.name in options.skip or who.program in options.skip:
                    self.results.miss(case, who, NoFigures("left out by --skip", lasting=True))
                elif who.mps and not options.mps:
                    self.results.miss(case, who, NoFigures("runs only with --mps", lasting=True))

    def turns(self, group: list[Contestant]) -> list[tuple[Case, Contestant]]:
        """Case by case, those of the group that are still in it. Each round, another goes first."""
        turns = []
        for case in self.options.cases:
            field = [who for who in report.field(self.options, case) if not self.results.is_given_up(case, who)]
            turns += [(case, who) for who in rotated([who for who in field if who in group], self.results.rounds_done)]
        return turns

    def say(self, text: str) -> None:
        line = f"round {self.results.rounds_done + 1}: {text}"
        print(line, file=sys.stderr)
        with (self.options.out / "log.txt").open("a", encoding="utf-8") as log:
            print(f"## {line}\n", file=log)

    def take_turn(self, starter: Starter, case: Case, who: Contestant, daemon: mps.Daemon | None = None) -> None:
        began, sizes, outcome = time.monotonic(), who.sizes(case, self.options.sizes), ""
        try:
            if who.is_peer:
                curve = peers.RUN[who.program](starter, self.results.facts, case, sizes)
            else:
                curve = ours.benchmark(starter, self.results, who.program, case)
            if daemon:
                daemon.check_used()
            self.results.add(case, who, curve, sizes)
        except NoFigures as why:
            self.results.miss(case, who, why)
            outcome = f", {why}"
        self.say(f"{case}, {who.title}: {time.monotonic() - began:.1f} s{outcome}")

    def miss_all(self, turns: list[tuple[Case, Contestant]], why: NoFigures) -> None:
        self.say(f"{turns[0][1].title}: {why}")
        for case, who in turns:
            self.results.miss(case, who, why)

    def run_plain(self) -> None:
        with mps.without_mps(self.options) as starter:
            for case, who in self.turns([who for who in CONTESTANTS if not who.mps and who != FLOOR]):
                self.take_turn(starter, case, who)

    def run_floors(self) -> None:
        if not (turns := self.turns([FLOOR])):
            return
        try:
            with mps.without_mps(self.options) as starter:
                floors = ours.floors(starter, self.results)
        except NoFigures as why:
            self.miss_all(turns, why)
        else:
            for case, who in turns:
                self.results.add(case, who, floors.get(case, {}), self.options.sizes)

    def run_under_mps(self) -> None:
        """The daemon lives only as long as this, so that its server never holds the GPU while the others run."""
        if not (turns := self.turns([who for who in CONTESTANTS if who.mps])):
            return
        try:
            with mps.under_mps(self.options) as daemon:
                for case, who in turns:
                    self.take_turn(daemon.clients, case, who, daemon)
        except NoFigures as why:
            self.miss_all(turns, why)

    def run(self) -> None:
        for number in range(self.options.rounds):
            for part in rotated([self.run_plain, self.run_floors, self.run_under_mps], number):
                part()
            self.results.rounds_done += 1
            report.write(self.options, self.results)


def main() -> int:
    contest = Contest(parse())
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        contest.run()
    except (KeyboardInterrupt, mps.Lingers) as error:
        report.write(contest.options, contest.results)
        print(f"error: cut short: {str(error) or 'interrupted'}", file=sys.stderr)
        return contest.results.status() or ours.BROKE
    finally:
        print(contest.options.out / "summary.md")
    return contest.results.status()
