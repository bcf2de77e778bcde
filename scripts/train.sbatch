#!/usr/bin/env bash
# Trains under SLURM, and carries on by itself after preemption or the time limit.
#
#   ./run.sh data data=wikitext-103      # once, where there is a network
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=4 --mem=64G \
#       scripts/train.sbatch data=wikitext-103 trainer.accelerator=gpu budget.minutes=30
#
# Submit it from the checkout, or name the program in HELDOUT. The arguments are overrides.
# It asks for no GPUs itself, since clusters differ in how they name them.
#SBATCH --job-name=heldout
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# On preemption SLURM signals this shell too. It has to outlive the tasks while they save.
trap : TERM

# A requeued job keeps its number, and so finds its own folder again. It goes on with the copy of
# your code in there, even if you have edited the original since.
[ "${SLURM_RESTART_COUNT:-0}" -eq 0 ] || set -- trust_code=true "$@"
srun --kill-on-bad-exit=1 "${HELDOUT:-./run.sh}" train \
  trainer=ddp "out=runs/slurm-$SLURM_JOB_ID" resume=true "$@"
status=$?

# A job that was preempted, or stopped ahead of its time limit, requeues itself. Before 24.05, SLURM
# does not requeue one that exits within the GraceTime. Requeueing would also revive a cancelled job,
# but that is no longer RUNNING. One task of an array is named ARRAY_TASK.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
if [ "$status" -ne 0 ]; then
  preempted_at=$(squeue --noheader --jobs="$job" --states=RUNNING --Format=PreemptTime)
  case $preempted_at,$status in
    ,*) ;;
    *[0-9]*,* | *,$((128 + $(kill -l USR1))) | *,$((128 + $(kill -l USR2)))) scontrol requeue "$job" ;;
  esac
fi
exit "$status"
