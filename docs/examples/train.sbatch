#!/usr/bin/env bash
# sbatch docs/examples/train.sbatch RECIPE OUTPUT_DIR [overrides]
#SBATCH --job-name=isotrain
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
recipe=$1 output=$2
shift 2

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300
export HF_HUB_DISABLE_TELEMETRY=1
ulimit -Sn "$(ulimit -Hn)"

checkpoints() { echo "$output"/checkpoints/global_step_*; }
before=$(checkpoints)
status=0
trap : TERM # the script outlives a pre-emption's signal, to requeue the job itself

# The job goes on while half of its torchruns do. Some versions of srun don't take the number of cores over from sbatch.
srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes="$(((SLURM_NNODES + 1) / 2)):$SLURM_NNODES" --nproc_per_node="${SLURM_GPUS_ON_NODE:-1}" \
    --max-restarts=3 --rdzv-backend=c10d --rdzv-endpoint="$first_node:29400" --rdzv-id="$SLURM_JOB_ID" \
    tasks/train_text.py "$recipe" --train.checkpoint.output_dir "$output" --train.time_limit_minutes 225 "$@" ||
    status=$?

if [ "$status" = 0 ] && grep -q '"finished": true' "$output/run.json"; then
    exit 0
fi
# A job that was cancelled, or that failed without saving anything new, stays out of the queue.
read -r state preempted < <(squeue --noheader --jobs="$SLURM_JOB_ID" --Format=State,PreemptTime)
if [ "$state" = RUNNING ] && { [ "$preempted" != N/A ] || [ "$(checkpoints)" != "$before" ]; }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit 1
