#!/usr/bin/env bash
# Runs an experiment on every GPU of this machine. Install with: pip install '.[cuda]' (or '.[cuda12]')
#   [DRY_RUN=1] launch/gpu.sh --config=configs/multiset.py [overrides]
set -euo pipefail
# Naming the platform makes a missing GPU an error, not a silent run on the CPU.
${DRY_RUN:+echo} env JAX_PLATFORMS=cuda python -m kshot_jax.main "$@"
