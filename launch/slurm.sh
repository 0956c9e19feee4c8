#!/usr/bin/env bash
#SBATCH --job-name=kshot --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 --time=01:00:00 --requeue
# One process for each GPU, with 8 cores to decode images, compile and fit priors. The workdir and KSHOT_CACHE_DIR
# must be on a file system that all nodes share; a requeued job then resumes.
#   sbatch [--nodes=N] launch/slurm.sh --config=configs/multiset.py --workdir=runs/a     (or DRY_RUN=1 launch/slurm.sh)
set -euo pipefail
# Some versions of srun do not inherit the job's cores for each task.
${DRY_RUN:+echo} srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-8}" \
    env JAX_PLATFORMS=cuda python -m kshot_jax.main --distributed "$@"
