# The 1.5B example on a cloud machine. From the repository's root:
#   sky launch skyrl-train/examples/gsm8k/skypilot.yaml --env REMOTE=s3://BUCKET/gsm8k
# With `sky jobs launch`, a machine that replaces a preempted one goes on from REMOTE. Never run on a cloud.
name: skyrl-gsm8k

resources:
  accelerators: A100-80GB:4
  disk_size: 256

workdir: .

envs:
  REMOTE: null

setup: |
  source scripts/setup.sh
  cd skyrl-train
  uv sync --extra ray --extra vllm --extra hub --extra s3
  [ -d data/gsm8k ] || .venv/bin/skyrl-gym prepare gsm8k

run: |
  cd skyrl-train
  source .venv/bin/activate
  unset RAY_ADDRESS # SkyPilot's own Ray is not for jobs
  bash examples/gsm8k/run_gsm8k.sh trainer.remote_ckpt_path="$REMOTE"
