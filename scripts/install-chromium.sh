#!/usr/bin/env bash
# Installs the browser that the page's tests open it in, where apt is at hand and needs no password.
set -euo pipefail

for browser in chromium chromium-browser google-chrome; do
  command -v "$browser" >/dev/null && exit
done
as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo --non-interactive)
if ! { "${as_root[@]}" apt-get update -qq && "${as_root[@]}" apt-get install -y -qq chromium; } >/dev/null; then
  echo "warning: could not install Chromium; the page's browser tests fail until it is on PATH" >&2
fi
