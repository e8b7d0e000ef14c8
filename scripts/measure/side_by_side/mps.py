"""Environments with and without MPS."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .cases import NoFigures
from .options import Options
from .processes import Starter, find

CONTROL = "nvidia-cuda-mps-control"


@contextmanager
def without_mps(options: Options) -> Iterator[Starter]:
    """CUDA finds no daemon in an empty pipe folder, even if the machine runs one."""
    with tempfile.TemporaryDirectory(prefix="mps-") as pipes:
        yield Starter(options, {**os.environ, "LC_ALL": "C", "CUDA_MPS_PIPE_DIRECTORY": pipes})


class Lingers(Exception):
    """The daemon's server may still hold the GPU, so nothing more can be measured without it."""


@dataclass(frozen=True)
class Daemon:
    clients: Starter

    def ask(self, command: str) -> str:
        with suppress(subprocess.TimeoutExpired):
            line, environment = command + "\n", self.clients.environment
            return subprocess.run(
                [CONTROL], input=line, env=environment, capture_output=True, text=True, timeout=30, check=False
            ).stdout
        return ""

    def servers(self) -> list[str]:
        return [line.strip() for line in self.ask("get_server_list").splitlines() if line.strip().isdecimal()]

    def check_used(self) -> None:
        """A client that cannot reach the daemon runs without it, and does not say so."""
        if not self.servers():
            raise NoFigures("no MPS server started, so it ran without one", lasting=True)

    def stop(self) -> None:
        servers = self.servers()
        self.ask("quit -t 5")
        deadline = time.monotonic() + 30
        while alive := [pid for pid in servers if is_running(pid)]:
            if time.monotonic() > deadline:
                raise Lingers(f"the MPS server, process {alive[0]}, did not quit")
            time.sleep(0.05)


def is_running(pid: str) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@contextmanager
def under_mps(options: Options) -> Iterator[Daemon]:
    with without_mps(options) as private:
        environment = {**private.environment, "CUDA_MPS_LOG_DIRECTORY": private.environment["CUDA_MPS_PIPE_DIRECTORY"]}
        # The daemon's clients see only its GPUs, numbered from 0.
        clients = {name: value for name, value in environment.items() if name != "CUDA_VISIBLE_DEVICES"}
        daemon, control = Daemon(Starter(options, clients)), find(CONTROL)
        try:
            with Starter(options, environment).job() as job:
                if (started := job.run(control, "-d")).child.returncode != 0:
                    raise NoFigures(f"MPS did not start: {started.complaint()}", lasting=True)
            yield daemon
        finally:
            daemon.stop()
