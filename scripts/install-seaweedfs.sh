#!/usr/bin/env bash
# Installs SeaweedFS from conda-forge into .tools/. The tests start it as an S3 server of their own.
set -euo pipefail
into=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.tools/seaweedfs

if command -v weed >/dev/null || [ -x "$into/bin/weed" ]; then
  exit
fi
if ! installer=$(command -v micromamba || command -v mamba || command -v conda) ||
  ! "$installer" create --quiet --yes --prefix "$into" --override-channels --channel conda-forge seaweedfs >/dev/null; then
  echo "warning: could not install SeaweedFS with micromamba or conda; the S3 tests fail until weed is on PATH" >&2
fi
