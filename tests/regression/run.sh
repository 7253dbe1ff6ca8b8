#!/usr/bin/env bash
# Checks each recipe in cases/ against its curve, under DDP, ZeRO-2, ZeRO-3 and HSDP. REWRITE=1 stores the curves.
set -uo pipefail
cd "$(dirname "$0")/../.."
FSDP=--train.accelerator.fsdp_config
status=0

regress() {
    printf '%-9s %-6s ' "$name" "$1"
    timeout 600 isotrain regress "${recipe%.yaml}.json" ${REWRITE:+--rewrite} --ranks "$2" \
        -- "tasks/train_${task:-text}.py" "$recipe" "${@:3}" || status=1
}

for recipe in tests/regression/cases/[!_]*.yaml; do
    name=$(basename "$recipe" .yaml)
    task=$(sed -nE 's/^(distill|dpo|reward|rl):$/\1/p' "$recipe")
    if [ -n "${REWRITE:-}" ]; then
        regress plain 1
        continue
    fi
    regress ddp 2 $FSDP.fsdp_mode ddp
    regress zero2 2 $FSDP.reshard_after_forward false
    regress zero3 2
    regress hsdp 4 --train.accelerator.dp_replicate_size 2
done
exit $status
