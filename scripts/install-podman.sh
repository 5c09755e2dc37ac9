#!/usr/bin/env bash
# Installs podman, for the tests of container sandboxes.
set -euo pipefail

command -v podman >/dev/null && exit
sudo=$([ "$(id -u)" = 0 ] || echo "sudo -n")
if ! { $sudo apt-get update -qq && $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq podman runc; } >&2; then
  echo "error: install podman, for the tests of container sandboxes" >&2
  exit 1
fi
