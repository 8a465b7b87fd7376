#!/usr/bin/env bash
# usage: dist_test.sh CONFIG MODEL PROCESSES [test.py's flags]
# For several machines, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
exec "$(dirname "$0")/dist_run.sh" "$3" test.py "$1" "$2" "${@:4}"
