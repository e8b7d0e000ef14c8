"""Starts programs, watches where their ranks run, and leaves none behind."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .cases import NoFigures
from .options import Options


def find(program: str, folder: Path | None = None) -> str:
    if not (path := shutil.which(program, path=folder)):
        raise NoFigures(f"not installed: there is no {folder / program if folder else program}", lasting=True)
    return os.path.abspath(path)


def first_line(*command: str) -> str:
    """What a program says of its version."""
    try:
        said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return "version unknown"
    return said.decode(errors="replace").partition("\n")[0].strip("# ")


@dataclass
class Process:
    child: subprocess.Popen[bytes]
    file: Path

    def output(self) -> str:
        return self.file.read_text(errors="replace")

    def complaint(self) -> str:
        """Its exit status, and the line that most likely says why."""
        lines = [" ".join(line.split()) for line in self.output().splitlines() if any(map(str.isalpha, line))]
        errors = [line for line in lines if "error" in line.lower()]
        return f"exit {self.child.returncode}: {(errors or lines[-1:] or ['it printed nothing'])[0][:300]}"

    def checked_output(self) -> str:
        if self.child.returncode != 0:
            raise NoFigures(self.complaint())
        return self.output()


class Job:
    """The processes of one start, with one deadline and one scratch folder."""

    def __init__(self, options: Options, environment: dict[str, str], folder: Path) -> None:
        self.options = options
        self.environment = environment
        self.folder = folder
        self.deadline = time.monotonic() + options.timeout
        self.processes: list[Process] = []
        self.pins = folder / "pins"
        self.pins.mkdir()
        self.last_cpus: dict[int, set[int]] = {}

    def pinned(self, rank: str) -> list[str]:
        """The words that put the command after them on a rank's CPU."""
        cpus = ",".join(map(str, self.options.cpus))
        return [sys.executable, "-IS", str(Path(__file__).with_name("pin.py")), str(self.pins), cpus, rank]

    def start(self, *command: str) -> Process:
        file = self.folder / f"output-{len(self.processes)}"
        with file.open("wb") as output:
            try:
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=self.environment,
                    start_new_session=True,
                )
            except OSError as error:
                raise NoFigures(f"cannot start {command[0]}: {error.strerror}", lasting=True) from error
        self.processes.append(Process(child, file))
        return self.processes[-1]

    def run(self, *command: str) -> Process:
        process = self.start(*command)
        self.wait(lambda: process.child.poll() is not None)
        return process

    def ranks(self) -> list[tuple[int, int]]:
        """The rank and the id of each process that has been pinned."""
        return [(int(name[0]), int(name[2:])) for name in os.listdir(self.pins)]

    def wait(self, done: Callable[[], bool]) -> None:
        while not done():
            if time.monotonic() > self.deadline:
                raise NoFigures(f"hung: no end within {self.options.timeout} s", lasting=True)
            for rank, pid in self.ranks():
                with suppress(ProcessLookupError):
                    self.last_cpus[rank] = os.sched_getaffinity(pid)
            time.sleep(0.05)

    def check_cpus(self) -> None:
        """A library may bind a rank anew, and may visit every CPU as it starts. So the last sighting counts."""
        for rank, cpus in self.last_cpus.items():
            if cpus != {self.options.cpus[rank]}:
                raise NoFigures(f"rank {rank} moved from CPU {self.options.cpus[rank]} to {sorted(cpus)}")

    def end(self) -> None:
        running = [process.child for process in self.processes if process.child.poll() is None]
        if not running:
            return
        # A launcher gives its ranks process groups of their own.
        for _, pid in self.ranks():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for child in running:
            os.killpg(child.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                child.wait(3)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


@dataclass(frozen=True)
class Starter:
    """Makes jobs in one environment, and logs all that they print."""

    options: Options
    environment: dict[str, str]

    @contextmanager
    def job(self) -> Iterator[Job]:
        with tempfile.TemporaryDirectory(prefix="side-by-side-") as folder:
            job = Job(self.options, self.environment, Path(folder))
            try:
                yield job
            finally:
                job.end()
                with (self.options.out / "log.txt").open("a", encoding="utf-8") as log:
                    for process in job.processes:
                        assert isinstance(process.child.args, tuple)
                        print("$", shlex.join(process.child.args), file=log)
                        print(process.output(), file=log)
