"""Runs ferry's benchmarks and floors, and reads their records."""

import json
from typing import Any

from .cases import Case, Curve, NoFigures
from .options import BUFFERS
from .processes import Starter
from .results import Results

WRONG_DATA, USAGE, UNAVAILABLE, BROKE = 1, 2, 3, 4
FLAGS = {"ferry": [], "ipc": ["--transport", "ipc"], "pageable": ["--host-memory", "pageable"], "touch": ["--touch"]}
# A machine may lack these, and the run still stand.
OPTIONAL = ["ipc", "floor"]


def record(starter: Starter, results: Results, name: str, arguments: list[str]) -> Any:
    options = starter.options
    with starter.job() as job:
        file = job.folder / "record.json"
        try:
            ferry = job.run(options.ferry, *arguments, "--cpus", ",".join(map(str, options.cpus)), "--json", str(file))
        except NoFigures as error:
            raise NoFigures(str(error), status=BROKE, lasting=True) from error
        try:
            written = json.loads(file.read_bytes())
            results.keep(written)
        except (OSError, ValueError):
            written = None
        code = ferry.child.returncode
        if code == UNAVAILABLE and name in OPTIONAL:
            raise NoFigures(ferry.complaint(), lasting=True)
        if code != 0:
            status = code if code in (WRONG_DATA, UNAVAILABLE) else BROKE
            raise NoFigures(ferry.complaint(), status=status, lasting=code in (USAGE, UNAVAILABLE))
    if written is None:
        raise NoFigures("it wrote no record", status=BROKE)
    for item in written.get("runs", []) + written.get("floors", []):
        if item["not_a_result"]:
            raise NoFigures(f"not a result: {item['not_a_result']}", status=UNAVAILABLE, lasting=True)
    return written


def benchmark(starter: Starter, results: Results, name: str, case: Case) -> Curve:
    options = starter.options
    curve: Curve = {}
    for sweep in case.sweeps(options.sizes, options.max_iterations):
        [run] = record(starter, results, name, [case.benchmark, *FLAGS[name], *sweep, *case.buffers.split()])["runs"]
        cpus = [rank["cpu"] for rank in run["ranks"]]
        gpus = [rank["gpu"] for rank in run["ranks"] if rank["gpu"]]
        if (bound := [cpu and cpu["id"] for cpu in cpus]) != options.cpus:
            raise NoFigures(f"its ranks ran on CPUs {bound}", status=BROKE)
        if any(gpu["mps"] for gpu in gpus):
            raise NoFigures("it ran under MPS", status=BROKE)
        if len(gpus) == 2 and gpus[0]["uuid"] == gpus[1]["uuid"]:
            results.shared_gpu = True
        first = run["ranks"][0]
        results.facts["ferry"] = run["version"]
        results.facts["Host"] = f"{first['host']}, Linux {first['kernel']}"
        for cpu in cpus:
            results.facts[f"CPU {cpu['id']}"] = f"{cpu['model']}, core {cpu['core']}, socket {cpu['socket']}"
        for gpu in gpus:
            results.facts[f"GPU {gpu['index']}"] = f"{gpu['name']}, driver {gpu['driver']}, CUDA {gpu['cuda_version']}"
        curve |= {row["size"]: row["value"] for row in run["rows"]}
    return curve


def floors(starter: Starter, results: Results) -> dict[Case, Curve]:
    """For each case and size, the best that any mechanism reached."""
    sizes = starter.options.sizes
    pairs = sorted({case.buffers.replace(" ", "") for case in starter.options.cases})
    # Unasked, it measures those that the machine has.
    only = ["--buffers", ",".join(pairs)] if len(pairs) < len(BUFFERS) else []
    best: dict[Case, Curve] = {}
    for floor in record(starter, results, "floor", ["limits", "-m", f"{sizes[0]}:{sizes[-1]}", *only])["floors"]:
        for curve in floor["curves"]:
            case = Case(curve["benchmark"], curve.get("buffers") or floor["buffers"], curve["buffer_num"])
            values, better = best.setdefault(case, {}), min if case.is_latency else max
            for row in curve["rows"]:
                values[row["size"]] = better(row["value"], values.get(row["size"], row["value"]))
    return best
