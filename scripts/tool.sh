#!/usr/bin/env bash
# Runs a pinned tool, for format.sh, pre-commit and CI alike: tool.sh ruff|black|secrets|mkdocs [ARGUMENT]...
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

tool=$1
shift
case "$tool" in
  ruff) exec uv tool run --quiet ruff==0.17.5 "$@" ;;
  black) exec uv tool run --quiet black==26.10.1 --line-length 120 --target-version py312 "$@" ;;
  mkdocs) exec uv tool run --quiet --exclude-newer 2026-12-20T00:00:00Z --with pygments mkdocs==1.6.1 "$@" ;;
  secrets)
    # A model's name looks random to the scanner, and a variable's name looks like a key. Stored runs hold ids.
    exec uv tool run --quiet --from detect-secrets==1.5.0 detect-secrets-hook --no-verify \
      --exclude-secrets '^(HuggingFaceTB/SmolLM2-[0-9]+M-Instruct|OPENAI_API_KEY)$' --exclude-files /tests/stored/ "$@"
    ;;
  *) fail "unknown tool '$tool'" ;;
esac
