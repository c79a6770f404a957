#!/bin/bash
# Runs preemptible.py under Slurm until it has finished, over any number of time limits and preemptions.
# From the top of the repository, with a root that all nodes share:
#
#     sbatch launch/slurm.sbatch /shared/runs/long --every 30min --steps 100000
#
# Five minutes before the time limit, Slurm sends this shell SIGUSR1, which goes on through srun and torchrun to the
# ranks. On preemption, Slurm sends torchrun SIGTERM, and allows the partition's GraceTime. Either way the ranks save a
# step and end, and the job is requeued. A job that has finished, has failed or was cancelled is not.

#SBATCH --job-name=preemptible
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -u

# Seconds that torchrun gives its ranks after a signal. Keep it just under the notice in --signal; the default is 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
finished=$PWD/slurm-$SLURM_JOB_ID.finished
rm -f "$finished"

warned=false
# A batch shell that ends takes the job with it, so it outlives SIGTERM. It does not pass that on: srun would answer by
# killing the ranks.
trap : TERM
trap 'warned=true; kill -USR1 "${srun:-}" 2>/dev/null' USR1

# In the background, since bash runs no trap while it waits for a command in the foreground.
# The first node to end must not cut the others' save short.
srun --kill-on-bad-exit=0 bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
    --master-addr="$first_node" \
    --master-port="${MASTER_PORT:-29500}" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    launch/preemptible.py --finished "$finished" "$@" &
srun=$!

while kill -0 "$srun" 2>/dev/null; do
    wait "$srun"  # returns early for each signal
done
wait "$srun"
status=$?

if [[ $status == 0 || -e $finished ]]; then
    rm -f "$finished"
    exit 0
fi

# A job that is no longer RUNNING was cancelled, or Slurm is requeueing it already.
# The grace time of a preemption starts with no signal to this shell, but with a PreemptTime.
job=$(scontrol show job "$SLURM_JOB_ID")
if [[ $job == *JobState=RUNNING* && ($warned == true || $job =~ PreemptTime=[0-9]) ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
