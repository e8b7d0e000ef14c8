"""Tests of the command lines that the programs get, and of the formatting of ratios."""

import unittest

from ..cases import Case
from ..reference_tools import ucx_batch
from ..report import format_ratio

LATENCY, BW = Case("latency", "D H", "single"), Case("bw", "D H", "single")
SIZES = [4096, 8192, 16384]


class CommandLines(unittest.TestCase):
    def test_a_cap_costs_a_second_start_only_between_the_two_counts(self) -> None:
        self.assertEqual(LATENCY.sweeps(SIZES, None), [["-m", "4096:16384"]])
        self.assertEqual(BW.sweeps(SIZES, 300), [["-m", "4096:16384"]])
        self.assertEqual(LATENCY.sweeps(SIZES, 300), [["-m", "4096:16384", "-i", "300"]])
        self.assertEqual(
            LATENCY.sweeps(SIZES, 2000), [["-m", "4096:8192", "-i", "2000"], ["-m", "16384:16384", "-i", "1000"]]
        )

    def test_each_side_of_a_ucx_ping_pong_has_its_own_memory(self) -> None:
        self.assertEqual(ucx_batch(LATENCY, [8], 300, 0), "8 -t tag_lat -m cuda -s 8 -n 300 -w 100\n")
        self.assertEqual(ucx_batch(LATENCY, [8], 300, 1), "8 -t tag_lat -m host -s 8 -n 300 -w 100\n")

    def test_ucx_counts_messages(self) -> None:
        self.assertEqual(ucx_batch(BW, [8], None, 0), "8 -t tag_bw -m cuda,host -O 64 -s 8 -n 6400 -w 640\n")

    def test_a_loss_is_never_rounded_to_a_tie(self) -> None:
        self.assertEqual([format_ratio(ratio) for ratio in (0.99999, 1, 41.666)], ["0.999×", "1.00×", "41.67×"])
