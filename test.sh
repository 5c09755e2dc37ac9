#!/usr/bin/env bash
# Sets up, then checks and tests every package. `test.sh integration` runs the slower tests on real models and programs.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/scripts/setup.sh"
cd "$ROOT"
export OMP_NUM_THREADS=1 # threads that wait for each other do badly on cores that they share

# Runs the jobs that no other lane has claimed. It goes on after a failure, so that one run shows them all.
lane() {
  local claims=$1 job began
  shift
  for job in "$@"; do
    mkdir "$claims/${job//\//_}" 2>/dev/null || continue
    echo "== $job"
    began=$SECONDS
    eval "$job" || echo "== FAILED: $job" | tee -a "$claims/failed"
    echo "== $job took $((SECONDS - began)) s"
  done
}

# Runs COUNT jobs at a time, in their order, so give the longest first: in_lanes COUNT JOB...
# The other lanes' output comes after the first's.
in_lanes() {
  local count=$1 claims index pid pids status=0
  shift
  claims=$(mktemp -d)
  set -m # a process group each, so that Ctrl-C can end all that they started
  lane "$claims" "$@" </dev/null &
  pids=($!)
  for ((index = 1; index < count; index++)); do
    lane "$claims" "$@" </dev/null >"$claims/log-$index" 2>&1 &
    pids+=($!)
  done
  set +m
  trap 'kill -- "${pids[@]/#/-}" 2>/dev/null; exit 130' INT TERM
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
  trap - INT TERM
  cat "$claims"/log-*
  if [ -e "$claims/failed" ]; then cat "$claims/failed" && status=1; fi
  rm -r "$claims"
  return "$status"
}

tests() (activate "$1" && shift && pytest -q --durations=5 "$@")

types_and_layers() (activate "$1" && mypy && lint-imports --no-logo)

case "${1:-}" in
  "")
    bash scripts/install-sandbox.sh
    for package in "${PACKAGES[@]}"; do bash scripts/install.sh "$package" dev; done
    # Three lanes keep two cores busy, since many tests wait for a time limit to pass.
    in_lanes 3 "tests skyrl-train "{--ignore=,}tests/commands "tests skyrl-"{tx,gym,agent} \
      "types_and_layers skyrl-"{train,tx,agent} "bash scripts/quality.sh" "types_and_layers skyrl-gym"
    ;;
  integration)
    for program in sandbox postgres chromium seaweedfs; do bash "scripts/install-$program.sh"; done
    bash scripts/install-podman.sh || true # now, since two lanes cannot both use apt; the jobs that need it fail by themselves
    bash scripts/install.sh skyrl-agent dev
    bash scripts/install.sh skyrl-tx dev integrations
    bash scripts/install.sh skyrl-train dev integrations benchmarks gcs hub mcore mlflow ray s3 tensorboard wandb
    in_lanes 2 \
      "tests skyrl-train -m slow" \
      "tests skyrl-tx -m 'integrations or slow'" \
      "tests skyrl-train -m 'integrations or megatron'" \
      "bash scripts/check-gpu.sh --pretend" \
      "bash skyrl-agent/integration.sh" \
      "bash skyrl-gym/integration.sh" \
      "bash skyrl-train/tests/engine-environments.sh && tests skyrl-train -m 'sglang or vllm' && tests skyrl-agent -m sglang" \
      "skyrl-train/.venv/bin/pytest -q --durations=5 tests"
    ;;
  *) fail "usage: bash test.sh [integration]" ;;
esac
