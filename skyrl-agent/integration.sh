#!/usr/bin/env bash
# The tests on SmolLM2 and on other projects' real packages and programs.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/setup.sh"
activate skyrl-agent

bash "$ROOT/scripts/install-sandbox.sh"
bash "$ROOT/scripts/install-podman.sh"
bash "$ROOT/scripts/install.sh" skyrl-tx
bash "$ROOT/scripts/install.sh" skyrl-agent dev
pytest -q -m "slow or integrations" --ignore=tests/test_verl.py

# verl needs an older transformers than skyrl-train does, so it has an environment of its own.
# It imports cachetools and fastapi without requiring them.
venv="$ROOT/.tools/agent-verl"
uv venv --quiet --allow-existing "$venv"
uv pip install --quiet --python "$venv/bin/python" --editable . verl==0.9.1 cachetools fastapi pytest pytest-{asyncio,timeout}
"$venv/bin/python" -m pytest -q -m integrations tests/test_verl.py
