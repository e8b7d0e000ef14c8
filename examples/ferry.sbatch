#!/usr/bin/env bash
# An acceptance test for a pair of nodes. It runs `ferry doctor`, and then `ferry suite` with the pass criteria in the
# file LIMITS. It stops at the first command that fails, and exits with that command's code. Both nodes need the same
# ferry on the PATH. The results go to ferry-JOB/.
#
#   sbatch [--nodelist A,B] ferry.sbatch LIMITS [SUITE OPTION...]
#
#SBATCH --job-name=ferry
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --exclusive
#SBATCH --time=30
#SBATCH --output=ferry-%j.out
set -euo pipefail
[ -r "${1:-}" ] || { echo "usage: sbatch ferry.sbatch LIMITS [SUITE OPTION...], with a readable LIMITS" >&2; exit 2; }
out=ferry-$SLURM_JOB_ID
mkdir -p "$out"

# The ranks authenticate each other with this secret, so they need neither a PMI service nor a shared home directory.
FERRY_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
export FERRY_TOKEN

# --export=ALL passes the secret even after sbatch --export=NONE. With --cpu-bind=none, each rank binds itself to a core
# that is NUMA-local to its GPU.
srun --export=ALL --cpu-bind=none ferry doctor --json "$out/doctor.json"
srun --export=ALL --cpu-bind=none ferry suite --out "$out" --repeat 3 --expect="$1" "${@:2}"
