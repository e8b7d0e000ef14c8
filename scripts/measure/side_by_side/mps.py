"""Provides job environments with and without the CUDA Multi-Process Service (MPS)."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .cases import NoResult
from .options import Options
from .processes import JobFactory, find

MPS_CONTROL = "nvidia-cuda-mps-control"


@contextmanager
def without_mps(options: Options) -> Iterator[JobFactory]:
    """Points CUDA at an empty pipe directory, in which it finds no MPS daemon even if the machine runs one."""
    with tempfile.TemporaryDirectory(prefix="mps-") as pipes:
        yield JobFactory(options, {**os.environ, "LC_ALL": "C", "CUDA_MPS_PIPE_DIRECTORY": pipes})


class ServerStillRunning(Exception):
    """The MPS server did not quit. It may still hold the GPU, so no further run without MPS is valid."""


@dataclass(frozen=True)
class Daemon:
    clients: JobFactory

    def send_command(self, command: str) -> str:
        with suppress(subprocess.TimeoutExpired):
            line, environment = command + "\n", self.clients.environment
            return subprocess.run(
                [MPS_CONTROL], input=line, env=environment, capture_output=True, text=True, timeout=30, check=False
            ).stdout
        return ""

    def servers(self) -> list[str]:
        return [line.strip() for line in self.send_command("get_server_list").splitlines() if line.strip().isdecimal()]

    def check_used(self) -> None:
        """Fails if no MPS server has started. A client that cannot reach the daemon silently runs without MPS."""
        if not self.servers():
            raise NoResult("no MPS server started, so it ran without one", permanent=True)

    def stop(self) -> None:
        servers = self.servers()
        self.send_command("quit -t 5")
        deadline = time.monotonic() + 30
        while alive := [pid for pid in servers if is_running(pid)]:
            if time.monotonic() > deadline:
                raise ServerStillRunning(f"the MPS server, process {alive[0]}, did not quit")
            time.sleep(0.05)


def is_running(pid: str) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@contextmanager
def under_mps(options: Options) -> Iterator[Daemon]:
    """Starts a private MPS daemon, and stops it at the end of the context."""
    with without_mps(options) as private:
        environment = {**private.environment, "CUDA_MPS_LOG_DIRECTORY": private.environment["CUDA_MPS_PIPE_DIRECTORY"]}
        # The daemon's clients see only its GPUs, numbered from 0.
        clients = {name: value for name, value in environment.items() if name != "CUDA_VISIBLE_DEVICES"}
        daemon, control = Daemon(JobFactory(options, clients)), find(MPS_CONTROL)
        try:
            with JobFactory(options, environment).job() as job:
                if (started := job.run(control, "-d")).child.returncode != 0:
                    raise NoResult(f"MPS did not start: {started.failure_reason()}", permanent=True)
            yield daemon
        finally:
            daemon.stop()
