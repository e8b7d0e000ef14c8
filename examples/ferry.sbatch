#!/usr/bin/env bash
# Accepts a pair of nodes: the doctor, and then the suite, held against absolute limits. It stops at the first of them
# that fails, with its exit code. Both nodes need the same ferry on the PATH. The results go to ferry-JOB/.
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

# With this secret, plain srun works even if the nodes share no home folder.
FERRY_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
export FERRY_TOKEN

# The ranks get that secret even after sbatch --export=NONE. Unbound, each picks a core near its GPU.
srun --export=ALL --cpu-bind=none ferry doctor --json "$out/doctor.json"
srun --export=ALL --cpu-bind=none ferry suite --out "$out" --repeat 3 --expect="$1" "${@:2}"
