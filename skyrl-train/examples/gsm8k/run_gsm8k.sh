#!/usr/bin/env bash
# GRPO on GSM8K with Qwen2.5-1.5B on one node of 4 GPUs. Arguments are overrides, or --dry-run. Never run on GPUs.
#   uv sync --extra ray --extra vllm --extra hub && source .venv/bin/activate && skyrl-gym prepare gsm8k
set -euo pipefail

DATA_DIR=${DATA_DIR:-data/gsm8k}
NUM_GPUS=${NUM_GPUS:-4}

exec skyrl-train rl @ "$(dirname "${BASH_SOURCE[0]}")/qwen2.5-1.5b.toml" \
  data.train_data="$DATA_DIR/train.parquet" data.val_data="$DATA_DIR/validation.parquet" \
  trainer.placement.policy_num_gpus_per_node="$NUM_GPUS" generator.num_inference_engines="$NUM_GPUS" "$@"
