#!/usr/bin/env bash
# Sets up, then trains the example and prints the score before and after. Arguments are overrides: trainer.seed=1
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/scripts/setup.sh"

package=$ROOT/skyrl-train
[ -x "$package/.venv/bin/skyrl-train" ] || echo "Installing skyrl-train; torch makes this a download of a few GB" >&2
bash "$ROOT/scripts/install.sh" skyrl-train
exec "$package/.venv/bin/skyrl-train" rl @ "$package/examples/quickstart.toml" "$@"
