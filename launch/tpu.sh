#!/usr/bin/env bash
# Runs on every host of a TPU slice. Each needs `pip install '.[tpu]'`; with several hosts, the workdir and
# KSHOT_CACHE_DIR must be on a shared file system. JAX's process 0 writes the results.
# It need not be worker 0, so it prints its host's name when it starts.
#   [DRY_RUN=1] launch/tpu.sh TPU_NAME ZONE --config=multiset [overrides]
set -euo pipefail
name=${1:?usage: launch/tpu.sh TPU_NAME ZONE --config=NAME}
zone=${2:?ZONE is missing}
shift 2
remote=$(printf '%q ' env JAX_PLATFORMS=tpu python -m kshot_jax.main --distributed "$@")
${DRY_RUN:+echo} gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all --command="$remote"
