#!/usr/bin/env bash
# The checks that need no package installed: style, secrets, the docs' links and locks.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
cd "$ROOT"

bash scripts/tool.sh ruff check --quiet .
bash scripts/tool.sh black --quiet --check --diff .
git ls-files -z -- . ':!*.lock' | xargs -0 bash scripts/tool.sh secrets
bash scripts/tool.sh mkdocs build --strict # with --quiet, it would not count the warnings
bash scripts/lock.sh --check
