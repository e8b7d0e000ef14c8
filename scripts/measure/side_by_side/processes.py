"""Starts programs, checks on which CPUs their ranks run, and makes sure that all of them end."""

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

from .cases import NoResult
from .options import Options


def find(program: str, directory: Path | None = None) -> str:
    """Returns the absolute path of a program in `directory`, or on the PATH."""
    if not (path := shutil.which(program, path=directory)):
        raise NoResult(f"not installed: there is no {directory / program if directory else program}", permanent=True)
    return os.path.abspath(path)


def first_line(*command: str) -> str:
    """Runs a command that prints a version, and returns the first line of its output."""
    try:
        output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return "version unknown"
    return output.decode(errors="replace").partition("\n")[0].strip("# ")


@dataclass
class Process:
    child: subprocess.Popen[bytes]
    file: Path

    def output(self) -> str:
        return self.file.read_text(errors="replace")

    def failure_reason(self) -> str:
        """Returns the exit status with the line of output that most likely gives the cause."""
        lines = [" ".join(line.split()) for line in self.output().splitlines() if any(map(str.isalpha, line))]
        errors = [line for line in lines if "error" in line.lower()]
        return f"exit {self.child.returncode}: {(errors or lines[-1:] or ['it printed nothing'])[0][:300]}"

    def checked_output(self) -> str:
        if self.child.returncode != 0:
            raise NoResult(self.failure_reason())
        return self.output()


class Job:
    """The processes of one run of one program. They share a deadline and a temporary directory."""

    def __init__(self, options: Options, environment: dict[str, str], directory: Path) -> None:
        self.options = options
        self.environment = environment
        self.directory = directory
        self.deadline = time.monotonic() + options.timeout
        self.processes: list[Process] = []
        self.pins = directory / "pins"
        self.pins.mkdir()
        self.last_cpus: dict[int, set[int]] = {}

    def pinned(self, rank: str) -> list[str]:
        """Returns the command prefix that binds a program to the CPU of `rank`. See pin.py."""
        cpus = ",".join(map(str, self.options.cpus))
        return [sys.executable, "-IS", str(Path(__file__).with_name("pin.py")), str(self.pins), cpus, rank]

    def start(self, *command: str) -> Process:
        file = self.directory / f"output-{len(self.processes)}"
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
                raise NoResult(f"cannot start {command[0]}: {error.strerror}", permanent=True) from error
        self.processes.append(Process(child, file))
        return self.processes[-1]

    def run(self, *command: str) -> Process:
        process = self.start(*command)
        self.wait(lambda: process.child.poll() is not None)
        return process

    def ranks(self) -> list[tuple[int, int]]:
        """Returns the rank and the process ID of each process that pin.py has bound."""
        return [(int(name[0]), int(name[2:])) for name in os.listdir(self.pins)]

    def wait(self, done: Callable[[], bool]) -> None:
        """Polls until `done` returns true, and records the CPU affinity of each rank meanwhile."""
        while not done():
            if time.monotonic() > self.deadline:
                raise NoResult(f"hung: no end within {self.options.timeout} s", permanent=True)
            for rank, pid in self.ranks():
                with suppress(ProcessLookupError):
                    self.last_cpus[rank] = os.sched_getaffinity(pid)
            time.sleep(0.05)

    def check_cpus(self) -> None:
        """Fails if a library has bound a rank to other CPUs.

        Only the last observed affinity counts, because a library may visit every CPU while it initializes.
        """
        for rank, cpus in self.last_cpus.items():
            if cpus != {self.options.cpus[rank]}:
                raise NoResult(f"rank {rank} moved from CPU {self.options.cpus[rank]} to {sorted(cpus)}")

    def end(self) -> None:
        """Kills the processes that are still running."""
        running = [process.child for process in self.processes if process.child.poll() is None]
        if not running:
            return
        # A launcher puts each rank in its own process group, so the ranks must be killed separately.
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
class JobFactory:
    """Creates jobs that share an environment, and appends their commands and output to log.txt."""

    options: Options
    environment: dict[str, str]

    @contextmanager
    def job(self, variables: dict[str, str] | None = None) -> Iterator[Job]:
        with tempfile.TemporaryDirectory(prefix="side-by-side-") as directory:
            job = Job(self.options, self.environment | (variables or {}), Path(directory))
            try:
                yield job
            finally:
                job.end()
                with (self.options.out / "log.txt").open("a", encoding="utf-8") as log:
                    for process in job.processes:
                        assert isinstance(process.child.args, tuple)
                        print("$", shlex.join(process.child.args), file=log)
                        print(process.output(), file=log)
