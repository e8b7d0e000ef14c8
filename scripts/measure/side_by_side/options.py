"""The command line."""

import argparse
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from .cases import CONTESTANTS, FERRY, Case

BENCHMARKS = ["latency", "bw", "bibw"]
BUFFERS = ["DD", "DH", "HD", "HH"]


@dataclass(frozen=True)
class Options:
    out: Path
    cpus: list[int]
    ferry: str
    osu: Path | None
    launcher: list[str]
    ucx_perftest: str
    nvbandwidth: str
    mps: bool
    skip: list[str]
    rounds: int
    cases: list[Case]
    sizes: list[int]
    table_sizes: list[int]
    max_iterations: int | None
    timeout: int


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def size(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]*)([KMG]?)", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64K or 4M")
    return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]]


def sizes(text: str) -> list[int]:
    first, last = map(size, text.split(":", 1) if ":" in text else ("1", text))
    if first > last:
        raise argparse.ArgumentTypeError(f"the minimum of {text} is above its maximum")
    return [first << step for step in range((last // first).bit_length())]


def cpus(text: str) -> list[int]:
    chosen = [int(word) for word in text.split(",")]
    allowed = os.sched_getaffinity(0)
    if len(chosen) != 2 or len(allowed.intersection(chosen)) != 2:
        raise argparse.ArgumentTypeError(f"give two different CPUs out of {sorted(allowed)}")
    return chosen


def words(text: str) -> list[str]:
    if not (split := shlex.split(text)):
        raise argparse.ArgumentTypeError("it is empty")
    return split


def parse() -> Options:
    """Reads the command line and makes the output folder, or exits 2."""
    parser = argparse.ArgumentParser(description="Runs ferrybench and its installed peers in turns on the same cores.")
    add = parser.add_argument
    kit = shutil.which("ferry", path=Path(__file__).resolve().parent.parent)
    others = [contestant.name for contestant in CONTESTANTS if contestant != FERRY]
    add("--out", type=Path, required=True, metavar="FOLDER", help="a new folder for the results")
    add("--cpus", type=cpus, required=True, metavar="A,B", help="the CPU of each rank")
    add("--ferry", default=kit or "ferry", metavar="PROGRAM", help="default: beside this script, or on the PATH")
    add("--osu", type=Path, metavar="FOLDER", help="holds OSU's programs; default: the PATH")
    add("--launcher", type=words, default="mpirun -np 2", metavar="WORDS", help="starts OSU; default: %(default)s")
    add("--ucx-perftest", default="ucx_perftest", metavar="PROGRAM", help="default: on the PATH")
    add("--nvbandwidth", default="nvbandwidth", metavar="PROGRAM", help="default: on the PATH")
    add("--mps", action="store_true", help="run the peers under MPS too")
    add("--skip", nargs="+", choices=others, default=[], metavar="NAME", help="leave out: " + ", ".join(others))
    add("--rounds", type=count, default=5, metavar="N", help="default: %(default)s")
    add("--benchmarks", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="default: all")
    add("--buffers", nargs="+", choices=BUFFERS, default=BUFFERS, help="default: all")
    add("-b", "--buffer-num", nargs="+", choices=["single", "multiple"], default=["single"], help="default: single")
    add("-m", "--message-size", dest="sizes", type=sizes, default="1:4M", metavar="[MIN:]MAX", help="default: 1:4M")
    add("--table-sizes", nargs="+", type=size, metavar="SIZE", help="those of the summary; default: 8 64K 4M")
    add("--max-iterations", type=count, metavar="N", help="nobody times more iterations than this at a size")
    add("--timeout", type=count, default=120, metavar="SECONDS", help="for one start; default: %(default)s")
    given = vars(parser.parse_args())

    benchmarks, pairs, slots = given.pop("benchmarks"), given.pop("buffers"), given.pop("buffer_num")
    cases = (
        Case(benchmark, " ".join(pair), "single" if benchmark == "latency" else slot)
        for benchmark in benchmarks
        for pair in pairs
        for slot in slots
    )
    swept = given["sizes"]
    shown = given.pop("table_sizes") or [size for size in (8, 2**16, 2**22) if size in swept] or swept[-1:]
    options = Options(**given, cases=list(dict.fromkeys(cases)), table_sizes=shown)
    if strays := sorted(set(shown) - set(swept)):
        parser.error(f"--table-sizes: -m does not reach {strays[0]} B")
    if not shutil.which(options.ferry):
        parser.error(f"--ferry: there is no program {options.ferry}")
    try:
        options.out.mkdir(parents=True)
    except OSError as error:
        parser.error(f"--out: cannot make {options.out}: {error.strerror}")
    return options
