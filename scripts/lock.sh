#!/usr/bin/env bash
# Writes each package's requirements*.lock from its pyproject.toml: lock.sh [--check | --upgrade]
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

exec uv run --quiet --no-project "$ROOT/scripts/lock.py" "$@"
