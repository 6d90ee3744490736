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
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu

export PSD_CHECKPOINT_DIR=${PSD_CHECKPOINT_DIR:-checkpoints/$SLURM_JOB_ID}
srun psrun "$@"
