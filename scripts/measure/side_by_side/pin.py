"""pin.py FOLDER A,B RANK COMMAND...: becomes COMMAND on that rank's CPU, and leaves its process id in FOLDER.

A RANK of `launcher` is read from the environment.
"""

import os
import signal
import sys

RANK_VARIABLES = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "SLURM_PROCID"]

if __name__ == "__main__":
    folder, cpus, rank, *command = sys.argv[1:]
    if rank == "launcher":
        rank = next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), "none")
    if rank not in ("0", "1"):
        sys.exit(f"error: the launcher must start ranks 0 and 1, and this one's is {rank}")
    os.sched_setaffinity(0, {int(cpus.split(",")[int(rank)])})
    open(f"{folder}/{rank}-{os.getpid()}", "x").close()
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], command)
