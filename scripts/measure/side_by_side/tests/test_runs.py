"""Runs the script as a user does, on a PATH that holds only fakes."""

import csv
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..cases import CONTESTANTS, FERRY
from ..mps import CONTROL, is_running

HERE = Path(__file__).resolve().parent
CPUS = sorted(os.sched_getaffinity(0))[:2]


@unittest.skipIf(len(CPUS) < 2, "needs two CPUs")
class Runs(unittest.TestCase):
    def setUp(self) -> None:
        temporary = tempfile.TemporaryDirectory()
        self.addCleanup(temporary.cleanup)
        self.folder = Path(temporary.name)
        self.out = self.folder / "out"
        for name in ["ferry", "mpirun", "osu_latency", "osu_bw", "ucx_perftest", "nvbandwidth", CONTROL]:
            fake = shlex.join([sys.executable, "-IS", str(HERE / "fake.py"), name])
            (self.folder / name).write_text(f'#!/bin/sh\nexec {fake} "$@"\n')
            (self.folder / name).chmod(0o755)

    def start(self, who: str, flags: str, fault: str) -> subprocess.Popen[str]:
        """One round of H H latency at 8 B between ferry and `who`, unless the flags say otherwise."""
        skip = [other.name for other in CONTESTANTS if other != FERRY and other.name not in who.split()]
        defaults = f"--cpus {CPUS[0]},{CPUS[1]} --rounds 1 --benchmarks latency --buffers HH -m 8:8 --skip"
        script = [sys.executable, str(HERE.parents[1] / "side-by-side"), "--out", str(self.out)]
        return subprocess.Popen(
            [*script, *defaults.split(), *skip, *shlex.split(flags)],
            env={"PATH": str(self.folder), "FAKE_FOLDER": str(self.folder), "FAKE_FAULT": fault},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, script: subprocess.Popen[str], status: int) -> str:
        said = script.communicate()[0]
        self.assertNotIn("Traceback", said)
        self.assertEqual(script.returncode, status, said)
        return said

    def contest(self, who: str, flags: str = "", *, fault: str = "", status: int = 0) -> str:
        return self.finish(self.start(who, flags, fault), status)

    def cells(self, contestant: str, columns: str) -> list[str]:
        with (self.out / "cells.csv").open(encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if row["contestant"] == contestant]
        return [row[column] for row in rows for column in columns.split()]

    def summary(self) -> str:
        return (self.out / "summary.md").read_text(encoding="utf-8")

    def starts(self, *names: str) -> list[Any]:
        log = self.folder / "starts"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [start for start in map(json.loads, lines) if start["words"][0] in names]

    def assert_ended(self, name: str) -> None:
        pids = [str(start["pid"]) for start in self.starts(name)]
        self.assertTrue(pids)
        self.wait_until(lambda: not any(map(is_running, pids)))

    def wait_until(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 60
        while not done() and time.monotonic() < deadline:
            time.sleep(0.02)
        self.assertTrue(done())

    def test_latencies_get_medians_ranges_and_ratios(self) -> None:
        self.contest("osu ucx floor pageable", "--rounds 3")
        self.assertEqual(self.cells("ferry", "unit rounds median min max"), ["us", "3", "2", "1", "9"])
        self.assertEqual(self.cells("OSU", "median ratio pageable_ratio"), ["6", "3", "3"])
        self.assertEqual(self.cells("ucx_perftest", "median ratio"), ["1", "0.5"])
        self.assertEqual(self.cells("floor", "median ratio"), ["1", "0.5"])
        self.assertIn("| OSU | 6 (6 to 6) | 3.00×; pageable 3.00× |", self.summary())
        self.assertIn("- latency H H, ferry behind ucx_perftest: 8 B\n", self.summary())
        record = json.loads((self.out / "ferry.json").read_text())
        self.assertEqual([run["repeat"] for run in record["runs"]], [1, 1, 2, 2, 3, 3])

    def test_bandwidths_are_in_millions_of_bytes(self) -> None:
        self.contest("osu ucx nvbandwidth", "--benchmarks bw --buffers DH HD -m 1M:1M")
        self.assertEqual(self.cells("OSU", "median ratio"), ["2000", "4"] * 2)
        self.assertEqual(self.cells("ucx_perftest", "median"), ["1048.576"] * 2)
        self.assertEqual(self.cells("nvbandwidth", "buffers median"), ["D H", "50000", "H D", "40000"])
        self.assertIn("ferry behind nvbandwidth: **1 MiB**", self.summary())

    def test_the_floor_of_a_bandwidth_is_the_highest(self) -> None:
        self.contest("floor ucx", "--benchmarks bw")
        self.assertEqual(self.cells("floor", "median ratio"), ["16000", "0.5"])
        self.assertIn("limits -m 8:8 --buffers HH ", " ".join(self.starts("ferry")[-1]["words"]))
        self.assertEqual(self.cells("ucx_perftest", "median"), ["1048.576"])

    def test_they_take_turns_first_on_the_same_cpus(self) -> None:
        self.contest("osu", "--rounds 2")
        order = [start["words"][0] for start in self.starts("ferry", "osu_latency")]
        self.assertEqual(order, ["ferry", *["osu_latency"] * 4, "ferry"])
        self.assertEqual(sorted(start["cpus"] for start in self.starts("osu_latency")), sorted([[c] for c in CPUS] * 2))

    def test_only_the_peers_run_under_mps(self) -> None:
        self.contest("osu osu-mps", "--mps --buffers DD --rounds 3")
        self.assertEqual(self.cells("OSU", "rounds min") + self.cells("OSU under MPS", "rounds max"), list("3633"))
        self.assertIn("Both ranks share one GPU.", self.summary())
        self.assertTrue((self.folder / "quit").exists())

    def test_a_figure_is_not_called_mps_without_a_server(self) -> None:
        self.contest("osu osu-mps", "--mps --buffers DD", fault=f"{CONTROL}:no-server")
        self.assertEqual(
            self.cells("OSU under MPS", "median note"), ["", "no MPS server started, so it ran without one"]
        )

    def test_a_missing_peer_is_named(self) -> None:
        (self.folder / "ucx_perftest").unlink()
        self.contest("ucx")
        self.assertIn("- ucx_perftest, in latency H H: not installed", self.summary())

    def test_osu_without_cuda_gives_no_device_figures(self) -> None:
        self.contest("osu", "--buffers DD", fault="osu_latency:no-cuda")
        self.assertEqual(self.cells("OSU", "median note"), ["", "built without CUDA, so it took D for host memory"])

    def test_a_figure_rounded_to_zero_is_none(self) -> None:
        self.contest("osu", fault="osu_latency:zero")
        self.assertEqual(self.cells("OSU", "median note"), ["", "no figure at any size"])

    def test_a_launcher_must_start_two_ranks(self) -> None:
        self.contest("osu", "--launcher 'mpirun -np 1'")
        self.assertEqual(self.cells("OSU", "median note"), ["", "the launcher did not start ranks 0 and 1"])

    def test_a_waived_test_of_nvbandwidth_gives_no_figure(self) -> None:
        self.contest("nvbandwidth", "--benchmarks bw --buffers DH -m 1M:1M", fault="nvbandwidth:waived")
        self.assertEqual(self.cells("nvbandwidth", "median note"), ["", "its test ended as Waived"])

    def test_a_dead_ucx_server_ends_its_client(self) -> None:
        self.contest("ucx", fault="ucx_perftest:server-dies")
        self.assertEqual(self.cells("ucx_perftest", "note"), ["exit 1: UCX ERROR out of memory"])
        self.assert_ended("ucx_perftest")

    def test_a_hung_peer_is_ended_and_not_tried_again(self) -> None:
        self.contest("osu", "--timeout 5 --rounds 2", fault="osu_latency:hang")
        self.assertEqual(self.cells("OSU", "note"), ["hung: no end within 5 s"])
        self.assertEqual(len(self.starts("mpirun")), 1)
        self.assert_ended("osu_latency")

    def test_a_signal_keeps_the_figures_and_leaves_no_process(self) -> None:
        script = self.start("osu", "", "osu_latency:hang")
        self.addCleanup(script.terminate)
        self.wait_until(lambda: len(self.starts("osu_latency")) == 2)
        script.terminate()
        self.finish(script, 4)
        self.assertEqual(self.cells("ferry", "median"), ["2"])
        self.assert_ended("osu_latency")

    def test_wrong_data_fails_the_run(self) -> None:
        self.contest("", fault="ferry:wrong-data", status=1)
        self.assertEqual(self.cells("ferry", "median"), [""])
        self.assertIn("**ferry failed", self.summary())

    def test_an_emulated_run_gives_no_figures(self) -> None:
        self.contest("", fault="ferry:emulated", status=3)
        self.assertEqual(self.cells("ferry", "median note"), ["", "not a result: emulated"])

    def test_a_machine_without_floors_still_runs(self) -> None:
        self.contest("floor", fault="ferry:no-floors")
        self.assertEqual([self.cells(who, "median") for who in ("ferry", "floor")], [["2"], [""]])

    def test_bad_usage_starts_nothing(self) -> None:
        for flags in ["--cpus 0,0", "--cpus x", "-m 8:4", "--rounds 0", "--table-sizes 16", "--ferry none", "--out /"]:
            with self.subTest(flags):
                self.assertIn(flags.split()[0], self.contest("", flags, status=2).splitlines()[-1])
        self.assertEqual((self.starts("ferry"), self.out.exists()), ([], False))
