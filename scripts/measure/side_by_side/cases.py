"""What is measured, by whom, and how often."""

from dataclasses import dataclass

WINDOW = 64
LARGEST_SHORT = 8192

# Microseconds or MB/s (10^6 bytes), by message size.
Curve = dict[int, float]


class NoFigures(Exception):
    """Why a start gave nothing. `status` is the least that the whole run then exits with.

    The reason opens with words of ours, never a program's, so that a spreadsheet takes it for text.
    """

    def __init__(self, reason: str, *, status: int = 0, lasting: bool = False) -> None:
        super().__init__(reason)
        self.status = status
        self.lasting = lasting


@dataclass(frozen=True)
class Case:
    benchmark: str
    buffers: str
    buffer_num: str

    def __str__(self) -> str:
        return f"{self.benchmark} {self.buffers}" + (" -b multiple" if self.buffer_num == "multiple" else "")

    @property
    def is_latency(self) -> bool:
        return self.benchmark == "latency"

    @property
    def unit(self) -> str:
        return "us" if self.is_latency else "MB/s"

    def warmup(self, size: int) -> int:
        short, long = (100, 10) if self.is_latency else (10, 2)
        return short if size <= LARGEST_SHORT else long

    def iterations(self, size: int, cap: int | None = None) -> int:
        """OSU's count, which is ours too, or the cap if that is less."""
        short, long = (10000, 1000) if self.is_latency else (100, 20)
        count = short if size <= LARGEST_SHORT else long
        return min(count, cap or count)

    def sweeps(self, sizes: list[int], cap: int | None) -> list[list[str]]:
        """OSU's flags for the fewest starts that keep to the cap. One `-i` holds for every size of a start."""
        groups: dict[int | None, list[int]] = {}
        capped = any(self.iterations(size, cap) != self.iterations(size) for size in sizes)
        for size in sizes:
            groups.setdefault(self.iterations(size, cap) if capped else None, []).append(size)
        slots = ["-b", "multiple"] if self.buffer_num == "multiple" else []
        return [
            ["-m", f"{group[0]}:{group[-1]}", *(["-i", str(count)] if count else []), *slots]
            for count, group in groups.items()
        ]


@dataclass(frozen=True)
class Contestant:
    program: str
    title: str
    mps: bool = False

    @property
    def name(self) -> str:
        return self.program + ("-mps" if self.mps else "")

    @property
    def is_peer(self) -> bool:
        return self.program in PEERS

    def sizes(self, case: Case, sizes: list[int]) -> list[int]:
        """Those of the sizes at which it has a test like the case."""
        one_way = case.benchmark != "bibw" and case.buffer_num == "single"
        serves = {
            "ipc": "D" in case.buffers,
            "pageable": "H" in case.buffers,
            "touch": case.buffers == "H H",
            "ucx": one_way,
            "nvbandwidth": one_way and not case.is_latency and case.buffers in ("D H", "H D"),
        }
        if not serves.get(self.program, True) or (self.mps and "D" not in case.buffers):
            return []
        return [size for size in sizes if self.program != "nvbandwidth" or size % 2**20 == 0]


PEERS = {"osu": "OSU", "ucx": "ucx_perftest", "nvbandwidth": "nvbandwidth"}
FERRY = Contestant("ferry", "ferry")
PAGEABLE = Contestant("pageable", "ferry --host-memory pageable")
FLOOR = Contestant("floor", "floor")
CONTESTANTS = [
    FERRY,
    Contestant("ipc", "ferry --transport ipc"),
    PAGEABLE,
    Contestant("touch", "ferry --touch"),
    FLOOR,
    *(Contestant(name, title + " under MPS" * mps, mps) for name, title in PEERS.items() for mps in (False, True)),
]
