#!/usr/bin/env bash
# Writes each package's requirements.lock from its pyproject.toml. With --check, fails where the two disagree.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
mode=${1:-}

lock() {
  local file=$1 resolved
  shift
  resolved=$(uv export --quiet --frozen --no-emit-local --no-header --no-annotate "$@")
  if [ "$mode" = --check ]; then
    diff "$file" - <<<"$resolved" || fail "$PWD/$file is out of date; run bash scripts/lock.sh"
  else
    echo "$resolved" >"$file"
  fi
}

for package in "${PACKAGES[@]}"; do
  cd "$ROOT/$package"
  uv lock --quiet --upgrade # as a fresh clone would resolve, whatever an older uv.lock holds
  if [ "$package" = skyrl-train ]; then
    lock requirements.lock "${TRAIN_EXTRAS[@]}"
    lock requirements-sglang.lock --extra sglang
    lock requirements-vllm.lock --extra vllm
  else
    lock requirements.lock --all-extras
  fi
done
