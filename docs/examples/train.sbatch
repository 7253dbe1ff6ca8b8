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
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
recipe=$1 output=$2
shift 2

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300
export HF_HUB_DISABLE_TELEMETRY=1

# Some versions of srun don't take the number of cores over from sbatch.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes="$SLURM_NNODES" --nproc_per_node=8 \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:29400" --rdzv-id="$SLURM_JOB_ID" \
    tasks/train_text.py "$recipe" --train.checkpoint.output_dir "$output" --train.time_limit_minutes 225 "$@"

# An error has ended this script by now. A run that only ran out of time goes back into the queue.
grep -q '"finished": true' "$output/run.json" || scontrol requeue "$SLURM_JOB_ID"
