#!/usr/bin/env bash
# sbatch [--nodes N] deploy/slurm.sh recipe.yaml [--set ...]
# Two minutes before the time limit the job saves, and goes back into the queue.
#SBATCH --job-name=train-lora
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
most_requeues="${MAX_REQUEUES:-50}"

# One supervisor a node starts that node's ranks. It outlives a dead peer, to report how the job stands.
srun --kill-on-bad-exit=0 --wait=0 train-lora "$@" --set "train.nodes=$SLURM_JOB_NUM_NODES"
status=$?

case "$status" in
    0 | 2 | 3 | 4 | 77) ;;  # finished, invalid, failed, cancelled, or running elsewhere
    *) # suspended, refused or killed
        if [ "${SLURM_RESTART_COUNT:-0}" -lt "$most_requeues" ]; then
            scontrol requeue "$SLURM_JOB_ID"
        fi
        ;;
esac
exit "$status"
