#!/usr/bin/env bash
source "$(dirname "$0")/common.sh"
sft Qwen3-0.6B-Base-sft-no-reshard --train.accelerator.fsdp_config.reshard_after_forward false \
    --train.accelerator.fsdp_config.reshard_after_backward false "$@"
