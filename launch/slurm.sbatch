#!/usr/bin/env bash
# With the venv active, on a disk that all nodes see:
#   sbatch launch/slurm.sbatch FLAGS...                            one node
#   sbatch --nodes 2 --gres gpu:8 launch/slurm.sbatch FLAGS...     several
#   sbatch --array 0-3 launch/slurm.sbatch SWEEP.yaml FLAGS...     a grid's trials, one a task
# Five minutes before the time limit it saves, and is requeued. sbatch's own flags overrule these:
#SBATCH --job-name=loratrain
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    task='exec loratrain sweep "$@" --trial "$SLURM_ARRAY_TASK_ID"'
else
    first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    export MEETING=${LORATRAIN_MASTER:-$first_node}:$((20000 + SLURM_JOB_ID % 10000))
    task='exec loratrain launch --nodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" --master "$MEETING" "$@"'
fi

warned=0
trap 'warned=1; kill -USR1 "$step"' USR1
trap : TERM # scancel signals the tasks itself. This shell stays until they have saved
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 bash -c "$task" loratrain "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do # a signal ends a wait early
    wait "$step"
done
wait "$step"
status=$?

if [ "$warned" = 1 ] && [ "$status" = 75 ]; then
    if [ "${SLURM_RESTART_COUNT:-0}" -lt "${LORATRAIN_REQUEUES:-50}" ]; then
        echo "The time is nearly up: requeueing."
        scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
    else
        echo "error: requeued ${SLURM_RESTART_COUNT:-0} times, which is LORATRAIN_REQUEUES. Submit it again to go on." >&2
    fi
fi
exit "$status"
