#!/usr/bin/env bash
# The slow tests, and those on other projects' real packages and servers.
# Their dependencies conflict, so each has a virtual environment of its own.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/setup.sh"
activate skyrl-gym

bash "$ROOT/scripts/install-sandbox.sh"
bash "$ROOT/scripts/install-podman.sh"

declare -A PEERS=(
  [tests/adapters/test_openenv.py]="openenv==0.10.0"
  [tests/adapters/test_verifiers_classic.py]="verifiers==0.3.1"
  [tests/adapters/test_verifiers_taskset.py]="verifiers==0.4.0"
  [tests/graders/test_on_ray.py]="ray==2.61.0"
)
files=("${!PEERS[@]}")
bash "$ROOT/scripts/install.sh" skyrl-gym dev hub
pytest -m "slow or integrations" "${files[@]/#/--ignore=}"
for file in "${files[@]}"; do
  venv="$ROOT/.tools/gym-${PEERS[$file]/==/-}"
  uv venv --quiet --allow-existing "$venv"
  uv pip install --quiet --python "$venv/bin/python" --editable ".[dev]" "${PEERS[$file]}"
  "$venv/bin/python" -m pytest -m integrations "$file"
done
