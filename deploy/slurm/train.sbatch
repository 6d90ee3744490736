#!/bin/bash
# One psd job, with a shard and a worker on each node:
#
#     sbatch --nodes 4 --gpus-per-node 4 train.sbatch worker --model resnet50 --data /data/imagenet
#     sbatch --nodes 2 train.sbatch python train.py
#
# Checkpoints go to checkpoints/JOB, in the folder that it is submitted from. A job that Slurm
# requeues resumes from them. To go on with another job's, name them in PSD_CHECKPOINT_DIR.
# The nodes need the same ~/.config/psd/secret. A shared home folder is enough.
#SBATCH --job-name=psd
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu

export PSD_CHECKPOINT_DIR=${PSD_CHECKPOINT_DIR:-checkpoints/$SLURM_JOB_ID}

# This script, and the output of all tasks, end with the first node. Slurm would then keep the other
# nodes until the time limit, so the last one watches for that.
last=$(scontrol show hostnames | tail -n 1)
srun --overlap --no-kill --nodelist="$last" --nodes=1 --ntasks=1 --gres=none --quiet \
    --input=none --output=none sh -c "
    until sinfo --noheader --nodes=$SLURMD_NODENAME --states=down --format=%N | grep -q .; do
        sleep 10
    done
    scontrol requeue $SLURM_JOB_ID" &

status=0
srun --no-kill --kill-on-bad-exit=0 --wait=0 psrun "$@" || status=$?

# After the loss of a node, a second run does whatever is left: the rest of a job that had to stop,
# or only the saving that a lost worker was to do.
nodes=$(squeue --noheader --jobs="$SLURM_JOB_ID" --states=running --format=%D)
if ((status != 0 && ${nodes:-$SLURM_JOB_NUM_NODES} < SLURM_JOB_NUM_NODES)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
