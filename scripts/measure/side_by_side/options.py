"""Parses the command line."""

import argparse
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from .cases import FERRY, PROGRAMS, TOOL_FOR_TRANSPORT, Case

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
    transport: str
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


def command_line(text: str) -> list[str]:
    if not (split := shlex.split(text)):
        raise argparse.ArgumentTypeError("it is empty")
    return split


def parse() -> Options:
    """Parses the command line and creates the output directory. Exits with code 2 if either fails."""
    parser = argparse.ArgumentParser(description="Runs ferrybench and its installed peers in turns on the same cores.")
    add = parser.add_argument
    kit = shutil.which("ferry", path=Path(__file__).resolve().parent.parent)
    others = [program.name for program in PROGRAMS if program != FERRY]
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder for the results")
    add("--cpus", type=cpus, required=True, metavar="A,B", help="the CPU of each rank")
    add("--ferry", default=kit or "ferry", metavar="PROGRAM", help="default: beside this script, or on the PATH")
    add("--osu", type=Path, metavar="DIR", help="holds OSU's programs; default: the PATH")
    add(
        "--launcher",
        type=command_line,
        default="mpirun -np 2",
        metavar="COMMAND",
        help="starts the MPI ranks; default: %(default)s",
    )
    add("--ucx-perftest", default="ucx_perftest", metavar="PROGRAM", help="default: on the PATH")
    add("--nvbandwidth", default="nvbandwidth", metavar="PROGRAM", help="default: on the PATH")
    add(
        "--transport",
        choices=["auto", *TOOL_FOR_TRANSPORT],
        default="auto",
        help="ferrybench's transport: mpi is compared only with OSU, under the same launcher, and tcp only with "
        "ucx_perftest, over TCP on loopback; default: %(default)s",
    )
    add("--mps", action="store_true", help="run the peers under MPS too")
    add("--skip", nargs="+", choices=others, default=[], metavar="NAME", help="leave out: " + ", ".join(others))
    add("--rounds", type=count, default=5, metavar="N", help="default: %(default)s")
    add("--benchmarks", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="default: all")
    add("--buffers", nargs="+", choices=BUFFERS, help="default: all, or HH with --transport tcp")
    add("-b", "--buffer-num", nargs="+", choices=["single", "multiple"], default=["single"], help="default: single")
    add("-m", "--message-size", dest="sizes", type=sizes, default="1:4M", metavar="[MIN:]MAX", help="default: 1:4M")
    add("--table-sizes", nargs="+", type=size, metavar="SIZE", help="those of the summary; default: 8 64K 4M")
    add("--max-iterations", type=count, metavar="N", help="nobody times more iterations than this at a size")
    add("--timeout", type=count, default=120, metavar="SECONDS", help="for one start; default: %(default)s")
    arguments = vars(parser.parse_args())

    benchmarks, pairs, slots = arguments.pop("benchmarks"), arguments.pop("buffers"), arguments.pop("buffer_num")
    supported = ["HH"] if arguments["transport"] == "tcp" else BUFFERS
    if not set(pairs := pairs or supported) <= set(supported):
        parser.error("--transport tcp supports only --buffers HH")
    if arguments["mps"] and arguments["transport"] != "auto":
        parser.error("--mps cannot be combined with --transport mpi or tcp")
    cases = (
        Case(benchmark, " ".join(pair), "single" if benchmark == "latency" else slot)
        for benchmark in benchmarks
        for pair in pairs
        for slot in slots
    )
    swept = arguments["sizes"]
    shown = arguments.pop("table_sizes") or [size for size in (8, 2**16, 2**22) if size in swept] or swept[-1:]
    options = Options(**arguments, cases=list(dict.fromkeys(cases)), table_sizes=shown)
    if unswept := sorted(set(shown) - set(swept)):
        parser.error(f"--table-sizes: -m does not reach {unswept[0]} B")
    if not shutil.which(options.ferry):
        parser.error(f"--ferry: there is no program {options.ferry}")
    try:
        options.out.mkdir(parents=True)
    except OSError as error:
        parser.error(f"--out: cannot make {options.out}: {error.strerror}")
    return options
