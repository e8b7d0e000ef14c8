"""ReFrame's own checks of osu_allreduce and osu_alltoall, for the partitions that have the feature `mpi`.

They run the programs of those names on the PATH, so put the directory of `ferry links` first there. The command lines,
the sanity check and the parsing of the output are those of hpctestlib. It is part of ReFrame's repository, and of its
Python package up to ReFrame 4.9.
"""

import reframe as rfm
from hpctestlib.microbenchmarks.mpi.osu import osu_benchmark
from reframe.core.builtins import parameter


@rfm.simple_test
class OsuCollective(osu_benchmark):
    """The latency at 8 B, with validation. `-S device_buffers=cuda` selects device buffers."""

    benchmark_info = parameter(
        inherit_params=True,
        filter_params=lambda benchmarks: [info for info in benchmarks if info[0].startswith("mpi.collective.")],
        fmt=lambda info: info[0],
    )
    valid_systems = ["+mpi"]
    valid_prog_environs = ["builtin"]
    num_tasks = 2
    time_limit = "5m"
