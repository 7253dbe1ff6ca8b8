# Shared by the sft*.sh scripts, which write to the working directory and pass further arguments on.
# Each trains for 20 steps, and then fails if `isotrain regress` finds that the curve has moved. All have one curve.
#   CI_HF_MODELS_DIR  holds Qwen/Qwen3-0.6B-Base; without it, a tiny Qwen3 stands in
#   CI_DATASET_DIR    holds tulu-3-sft-mixture/data; without it, shards with its columns stand in
#   NPROC             ranks (default: the number of GPUs, or 2)
#   CURVE             default: sft_stand_ins.json beside this file, or with either folder sft_real.json
#   REWRITE=1         stores the curve
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
command -v torchrun >/dev/null || PATH="$ROOT/.venv/bin:$PATH"

sft() {
    local output=$1 stand_ins="$ROOT/tests/e2e/stand_ins" real="${CI_HF_MODELS_DIR:-}${CI_DATASET_DIR:-}" status=0
    shift
    local gpus=$( (nvidia-smi -L 2>/dev/null || true) | wc -l)
    local ranks=${NPROC:-$((gpus ? gpus : 2))} curve=${CURVE:-$ROOT/tests/e2e/sft_real.json}
    local job=(
        "$ROOT/tasks/train_text.py" "$ROOT/configs/text/qwen3.yaml"
        --model.model_path "${CI_HF_MODELS_DIR:-$stand_ins}/Qwen/Qwen3-0.6B-Base"
        --data.train_path "${CI_DATASET_DIR:-$stand_ins}/tulu-3-sft-mixture/data"
        --train.checkpoint.output_dir "$output" --train.enable_full_determinism true
        --train.num_train_epochs 1 --train.max_steps 20 --train.wandb.enable false
    )
    if [ -z "$real" ]; then
        curve=${CURVE:-$ROOT/tests/e2e/sft_stand_ins.json}
        job+=(--train.precision fp32)  # so that one curve serves every machine
    fi

    rm -rf "$output"
    timeout "${TIMEOUT:-1800}" torchrun --nnodes=1 --nproc_per_node="$ranks" --master-port=4321 "${job[@]}" "$@" ||
        status=$?
    if [ -n "$real" ] && [ ! -e "$curve" ] && [ -z "${CURVE:-}${REWRITE:-}" ]; then
        echo "No curve is stored for real weights and data, so none was checked. REWRITE=1 stores $curve."
        return $status
    fi
    timeout "${TIMEOUT:-1800}" \
        isotrain regress "$curve" ${REWRITE:+--rewrite} --steps 20 --ranks "$ranks" -- "${job[@]}" "$@"
    return $status
}
