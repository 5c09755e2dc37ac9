#!/usr/bin/env bash
# Installs a package and some of its extras into its .venv, at the committed versions: install.sh PACKAGE [EXTRA]...
# Unlike `uv sync`, it asks the registry for nothing else. What the environment has already stays.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

[ -f "$ROOT/${1:-}/pyproject.toml" ] || fail "usage: bash scripts/install.sh PACKAGE [EXTRA]...; of ${PACKAGES[*]}"
cd "$ROOT/$1"
shift
lock=requirements.lock
options=(--quiet --python .venv/bin/python --editable . --requirements pyproject.toml)
for extra in "$@"; do
  [ "$extra" != tpu ] || fail "the locks leave out libtpu; docs/tx.md has the command for a TPU"
  [ ! -f "requirements-$extra.lock" ] || lock=requirements-$extra.lock
  options+=(--extra "$extra")
done
[ -x .venv/bin/python ] || uv venv --quiet --allow-existing .venv
uv pip install "${options[@]}" --constraints "$lock"
