# Shared by the sft*.sh scripts, which write to the working directory and pass further arguments on.
#   CI_HF_MODELS_DIR  holds Qwen/Qwen3-0.6B-Base; without it, a tiny Qwen3 is built
#   CI_DATASET_DIR    holds tulu-3-sft-mixture/data; without it, shards with its columns are built
#   NPROC             ranks (default: the number of GPUs, or 2)
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
command -v torchrun >/dev/null || PATH="$ROOT/.venv/bin:$PATH"

sft() {
    local output=$1 gpus
    shift
    gpus=$( (nvidia-smi -L 2>/dev/null || true) | wc -l)
    if [ -z "${CI_HF_MODELS_DIR:-}" ] || [ -z "${CI_DATASET_DIR:-}" ]; then
        stand_ins=$(mktemp -d)
        trap 'rm -rf "$stand_ins"' EXIT
        PYTHONPATH="$ROOT/tests" python -m support.stand_ins "$stand_ins"
    fi
    rm -rf "$output"
    timeout "${TIMEOUT:-1800}" \
        torchrun --nnodes=1 --nproc_per_node="${NPROC:-$((gpus ? gpus : 2))}" --master-port=4321 \
        "$ROOT/tasks/train_text.py" "$ROOT/configs/text/qwen3.yaml" \
        --model.model_path "${CI_HF_MODELS_DIR:-$stand_ins}/Qwen/Qwen3-0.6B-Base" \
        --data.train_path "${CI_DATASET_DIR:-$stand_ins}/tulu-3-sft-mixture/data" \
        --train.checkpoint.output_dir "$output" --train.enable_full_determinism true \
        --train.num_train_epochs 1 --train.max_steps 20 --train.wandb.enable false "$@"
}
