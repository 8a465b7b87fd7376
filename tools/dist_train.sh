#!/usr/bin/env bash
# usage: dist_train.sh CONFIG PROCESSES [train.py's flags]
# For several machines, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
exec "$(dirname "$0")/dist_run.sh" "$2" train.py "$1" "${@:3}"
