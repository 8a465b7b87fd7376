#!/usr/bin/env bash
# usage, from the project's root: sbatch tools/slurm_train.sh CONFIG [train.py's flags]
# WSOD_FSS_CACHE and the work directory should be on a file system that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --requeue
set -euo pipefail
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${PORT:-29500}
srun --kill-on-bad-exit python tools/train.py "$@" --launcher slurm --resume
