"""Runs the other programs, and brings their figures to microseconds and 10^6 bytes a second."""

import json
import re
import socket
from pathlib import Path

from .cases import WINDOW, Case, Curve, NoFigures
from .processes import Starter, find, first_line


def osu(starter: Starter, facts: dict[str, str], case: Case, sizes: list[int]) -> Curve:
    options = starter.options
    program, launcher = find(f"osu_{case.benchmark}", options.osu), find(options.launcher[0])
    # Naming H H would make a CUDA build open a GPU.
    buffers = case.buffers.split() if "D" in case.buffers else []
    curve: Curve = {}
    for sweep in case.sweeps(sizes, options.max_iterations):
        with starter.job() as job:
            command = [*options.launcher, *job.pinned("launcher"), program, *sweep, *buffers]
            output = job.run(*command).checked_output()
            if sorted(rank for rank, _ in job.ranks()) != [0, 1]:
                raise NoFigures("the launcher did not start ranks 0 and 1", lasting=True)
            job.check_cpus()
        if not (title := re.search(r"^# OSU (\S+) .* Test ?(.*)$", output, re.MULTILINE)):
            raise NoFigures("it did not print OSU's title")
        if buffers and title[1] != "MPI-CUDA":
            raise NoFigures("built without CUDA, so it took D for host memory", lasting=True)
        if "OSU" not in facts:
            facts["OSU"] = f"{title[2]}, through {first_line(launcher, '--version')}"
        rows = re.findall(r"^(\d+) +(\d+\.\d+) *$", output, re.MULTILINE)
        curve |= {int(size): float(value) for size, value in rows}
    return curve


def ucx_batch(case: Case, sizes: list[int], cap: int | None, rank: int) -> str:
    """One rank's tests, each named for its size. UCX counts messages, where we count windows."""
    memory = [{"D": "cuda", "H": "host"}[buffer] for buffer in case.buffers.split()]
    # `-m A,B` places a process's send and receive buffer. In a ping-pong, a rank has both of its own kind.
    test = f"-t tag_lat -m {memory[rank]}" if case.is_latency else f"-t tag_bw -m {','.join(memory)} -O {WINDOW}"
    each = 1 if case.is_latency else WINDOW
    return "".join(
        f"{size} {test} -s {size} -n {case.iterations(size, cap) * each} -w {case.warmup(size) * each}\n"
        for size in sizes
    )


def is_listening(port: int) -> bool:
    """Connecting would use up the server's one connection."""
    return f":{port:04X} 00000000:0000 0A " in Path("/proc/net/tcp").read_text()


def ucx(starter: Starter, facts: dict[str, str], case: Case, sizes: list[int]) -> Curve:
    program = find(starter.options.ucx_perftest)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with starter.job() as job:

        def command(rank: int, *address: str) -> list[str]:
            batch = job.folder / f"size-{rank}"
            batch.write_text(ucx_batch(case, sizes, starter.options.max_iterations, rank))
            return [*job.pinned(str(rank)), program, *address, "-p", str(port), "-b", str(batch), "-f", "-v"]

        # The client sends and holds the clock, as rank 0 does.
        server = job.start(*command(1))
        job.wait(lambda: is_listening(port) or server.child.poll() is not None)
        if server.child.returncode is not None:
            raise NoFigures(server.complaint())
        client = job.start(*command(0, "127.0.0.1"))
        # If one side fails, the other may spin for ever.
        job.wait(lambda: any(codes := [side.child.poll() for side in job.processes]) or None not in codes)
        if failed := [side for side in job.processes if side.child.returncode]:
            # The side that knows why may exit 0, and the other die of the closed socket.
            knowing = [side for side in job.processes if side.child.poll() is not None and "ERROR" in side.output()]
            raise NoFigures((knowing or failed)[0].complaint())
        output = client.output()
        job.check_cpus()
        # Name, iterations; then a percentile, the last interval's mean and the whole test's mean of the one-way
        # latency; and the last two of MiB/s and of messages a second.
        rows = re.findall(r"^(\d+), *\d+,[^,]+,[^,]+,([\d.]+),[^,]+,([\d.]+),[^,]+,(\d+)$", output, re.MULTILINE)
        if not rows:
            raise NoFigures(client.complaint())
    if "ucx_perftest" not in facts:
        facts["ucx_perftest"] = first_line(str(Path(program).with_name("ucx_info")), "-v")
    curve: Curve = {}
    for name, latency, mebibytes, rate in rows:
        size = int(name)
        # Whichever was printed with more digits: the rate has no decimals, and the bandwidth has two.
        per_second = int(rate) * size if int(rate) > float(mebibytes) * 100 else float(mebibytes) * 2**20
        curve[size] = float(latency) if case.is_latency else per_second / 1e6
    return curve


def nvbandwidth(starter: Starter, facts: dict[str, str], case: Case, sizes: list[int]) -> Curve:
    program = find(starter.options.nvbandwidth)
    rank = case.buffers.split().index("D")
    test = ["device_to_host_memcpy_ce", "host_to_device_memcpy_ce"][rank]
    curve: Curve = {}
    for size in sizes:
        samples = case.iterations(size, starter.options.max_iterations)
        flags = f"-t {test} -b {size >> 20} -i {samples} --loopCount {WINDOW} --useMean --disableAffinity --json"
        with starter.job() as job:
            output = job.run(*job.pinned(str(rank)), program, *flags.split()).checked_output()
            job.check_cpus()
        try:
            report = json.JSONDecoder().raw_decode(output, output.index("{"))[0]["nvbandwidth"]
            [result] = report["testcases"]
            if result["status"] != "Passed":
                raise NoFigures(f"its test ended as {result['status']}")
            [by_gpu] = result["bandwidth_matrix"]
            curve[size] = float(by_gpu[rank % len(by_gpu)]) * 1000
            facts["nvbandwidth"] = report["version"]
        except (ValueError, KeyError) as error:
            raise NoFigures(f"its report cannot be read: {error!r}") from error
    return curve


RUN = {"osu": osu, "ucx": ucx, "nvbandwidth": nvbandwidth}
