"""Usage: pin.py DIRECTORY A,B RANK COMMAND...

Binds itself to CPU A for rank 0 or CPU B for rank 1, creates the file RANK-PID in DIRECTORY, and executes COMMAND. If
RANK is `launcher`, the rank is read from the variables that the launcher has set.
"""

import os
import signal
import sys

RANK_VARIABLES = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "SLURM_PROCID"]

if __name__ == "__main__":
    directory, cpus, rank, *command = sys.argv[1:]
    if rank == "launcher":
        rank = next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), "none")
    if rank not in ("0", "1"):
        sys.exit(f"error: the launcher must start ranks 0 and 1, and this one's is {rank}")
    os.sched_setaffinity(0, {int(cpus.split(",")[int(rank)])})
    open(f"{directory}/{rank}-{os.getpid()}", "x").close()
    # Python ignores these signals, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], command)
