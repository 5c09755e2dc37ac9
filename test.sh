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

check() (
  echo "== $1"
  cd "$1"
  uv sync --quiet --inexact --extra dev
  uv run --no-sync mypy
  uv run --no-sync lint-imports --no-logo
  uv run --no-sync pytest -q
)

marked() (
  echo "== $1: $2"
  cd "$1"
  uv run --no-sync pytest -q -m "$2"
)

check_gym_and_train() {
  check skyrl-gym
  check skyrl-train
}
check_tx() { check skyrl-tx; }

integrate_gym() {
  echo "== skyrl-gym: integrations"
  bash skyrl-gym/integration.sh
}
integrate_tx_and_train() {
  marked skyrl-tx integrations
  marked skyrl-train integrations
}

case "${1:-}" in
  "")
    bash scripts/quality.sh
    bash scripts/install-sandbox.sh
    side_by_side check_gym_and_train check_tx
    ;;
  integration)
    bash scripts/install-postgres.sh
    bash scripts/install-chromium.sh
    uv sync --quiet --project skyrl-tx --extra dev --extra integrations
    uv sync --quiet --project skyrl-train "${TRAIN_EXTRAS[@]}"
    side_by_side integrate_gym integrate_tx_and_train
    marked skyrl-tx slow
    marked skyrl-train slow
    ;;
  *) fail "usage: bash test.sh [integration]" ;;
esac
