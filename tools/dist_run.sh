#!/usr/bin/env bash
# usage: dist_run.sh PROCESSES TOOL [its arguments]
set -euo pipefail
exec torchrun --nproc-per-node "$1" --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
    "$(dirname "$0")/$2" "${@:3}" --launcher pytorch
