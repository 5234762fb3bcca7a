#!/bin/bash
# Trains with one process per GPU, saves five minutes before the time limit, and queues itself again until it is done.
#
#   sbatch --nodes=2 scripts/slurm.sh retrofit ckpt/base datasets/rayleigh_benard --out runs/rb fsdp=true
#
# For one process per machine, give sbatch --ntasks-per-node=1 --cpus-per-task=32 as well.
#
#SBATCH --job-name=jaxretro
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Some versions of Slurm, from 22.05 on, do not pass the job's --cpus-per-task on to srun.
srun --kill-on-bad-exit=0 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} jaxretro "$@" --distributed
status=$?

# 143 is a run that has saved after SIGTERM. After scancel this script is gone too, and nothing is queued.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
