#!/usr/bin/env bash
#SBATCH --job-name=kshot-embed --array=1-16 --gpus=1 --cpus-per-task=8 --time=02:00:00 --requeue
# Each task of the array embeds one shard of a collection into DIRECTORY/partI.npz. Submit the same command again to
# resume: a finished shard is skipped, and a killed one continues from its cache in DIRECTORY.
#   sbatch [--array=1-N] launch/embed.sh DIRECTORY COLLECTION... [OPTION...]     (or DRY_RUN=1 launch/embed.sh ...)
# To repeat only some tasks, give the number of shards too: SHARD_COUNT=16 sbatch --array=3,7 launch/embed.sh ...
set -euo pipefail
if (($# < 2)); then
    echo "Usage: sbatch [--array=1-N] launch/embed.sh DIRECTORY COLLECTION... [OPTION...]" >&2
    exit 2
fi
directory=$1
shift
index=${SLURM_ARRAY_TASK_ID:-1}
count=${SHARD_COUNT:-${SLURM_ARRAY_TASK_COUNT:-1}}
if [[ -z ${SHARD_COUNT:-} && ${SLURM_ARRAY_TASK_MAX:-$count} != "$count" ]]; then
    echo "Error: the array must be 1-N. For a part of it, set SHARD_COUNT=N." >&2
    exit 2
fi
# A cache of its own outlives the node, and needs no lock between nodes.
cache=$directory/.cache$index
status=0
${DRY_RUN:+echo} env JAX_PLATFORMS="${JAX_PLATFORMS:-cuda}" KSHOT_EMBEDDINGS_CACHE_DIR="$cache" \
    python -m kshot_jax.cli embed "$@" --shard "$index/$count" -o "$directory/part$index.npz" || status=$?
# Status 1 means that the shard was written without some unreadable photos, unless Python itself failed.
if ((status <= 1)) && [[ -z ${DRY_RUN:-} && -f $directory/part$index.npz ]]; then
    rm -rf "$cache"
fi
exit $status
