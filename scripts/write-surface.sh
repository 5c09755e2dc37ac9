#!/usr/bin/env bash
# Rewrites each package's tests/surface.txt: its public names, commands, keys and routes. Read the diff for breaks.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

for package in "${PACKAGES[@]}"; do
  cd "$ROOT/$package"
  bash "$ROOT/scripts/install.sh" "$package" dev
  PYTHONPATH=$ROOT/scripts .venv/bin/python tests/test_surface.py
done
