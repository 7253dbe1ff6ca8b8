#!/usr/bin/env bash
source "$(dirname "$0")/common.sh"
sft Qwen3-0.6B-Base-sft-padded --train.pad_to_length true "$@"
