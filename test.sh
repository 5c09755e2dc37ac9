#!/usr/bin/env bash
# Sets up, then checks and tests every package. `test.sh integration` runs the slower tests on real models and programs.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/scripts/setup.sh"
cd "$ROOT"

# Tests on tiny models use one core each, so two commands run at once. The second's output comes after the first's.
side_by_side() {
  local log first second status=0
  log=$(mktemp)
  set -m # a process group each, so that Ctrl-C can end all that they started
  "$1" </dev/null &
  first=$!
  "$2" </dev/null >"$log" 2>&1 &
  second=$!
  set +m
  trap 'kill -- "-$first" "-$second" 2>/dev/null; exit 130' INT TERM
  wait "$first" || status=1
  wait "$second" || status=1
  trap - INT TERM
  cat "$log"
  rm "$log"
  return "$status"
}

# Runs a command under a heading, and goes on after a failure, so that one run shows them all.
failed=0
part() {
  local name=$1 began=$SECONDS
  shift
  echo "== $name"
  "$@" || { failed=1 && echo "== FAILED: $name"; }
  echo "== $name took $((SECONDS - began)) s"
}

check() (
  cd "$1" &&
    uv sync --quiet --inexact --extra dev &&
    uv run --no-sync mypy &&
    uv run --no-sync lint-imports --no-logo &&
    uv run --no-sync pytest -q --durations=5
)

marked() (cd "$1" && uv run --no-sync pytest -q --durations=5 -m "$2")

on_engines() { bash skyrl-train/tests/engine-environments.sh && marked skyrl-train "sglang or vllm"; }

check_train() {
  part skyrl-train check skyrl-train
  return "$failed"
}
check_the_others() {
  for package in skyrl-gym skyrl-tx skyrl-agent; do part "$package" check "$package"; done
  return "$failed"
}

integrate_train() {
  part "skyrl-train: integrations" marked skyrl-train "integrations or megatron"
  part "skyrl-train: slow" marked skyrl-train slow
  return "$failed"
}
integrate_the_others() {
  part "skyrl-gym: integrations" bash skyrl-gym/integration.sh
  part "skyrl-tx: integrations" marked skyrl-tx "integrations or slow"
  part "skyrl-agent: integrations" bash skyrl-agent/integration.sh
  part "skyrl-train: engines" on_engines
  return "$failed"
}

case "${1:-}" in
  "")
    bash scripts/quality.sh
    bash scripts/install-sandbox.sh
    side_by_side check_train check_the_others
    ;;
  integration)
    for program in postgres chromium seaweedfs; do bash "scripts/install-$program.sh"; done
    uv sync --quiet --project skyrl-tx --extra dev --extra integrations
    uv sync --quiet --project skyrl-train "${TRAIN_EXTRAS[@]}"
    export OMP_NUM_THREADS=1 # threads that wait for each other do badly on cores that they share
    side_by_side integrate_train integrate_the_others
    ;;
  *) fail "usage: bash test.sh [integration]" ;;
esac
