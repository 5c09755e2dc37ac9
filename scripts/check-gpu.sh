#!/usr/bin/env bash
# Runs the GPU tests, then prints MFU. It needs only a Python 3.12 with torch and transformers: python3, or $PYTHON.
# Arguments go to the benchmark.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}

# A few small packages go into a folder of ours if they are missing, so that the environment stays as it is.
export PYTHONPATH=$root/.tools/gpu-check${PYTHONPATH:+:$PYTHONPATH}
missing=()
for module in jaxtyping pydantic pytest tomli_w; do
  "$python" -c "import $module" 2>/dev/null || missing+=("$module")
done
if [ ${#missing[@]} -gt 0 ]; then
  pip=("$python" -m pip)
  "${pip[@]}" --version >/dev/null 2>&1 || pip=(python3 -m pip --python "$python")
  "${pip[@]}" install --quiet --target "$root/.tools/gpu-check" "${missing[@]}"
fi

cd "$root/skyrl-train"
"$python" -m pytest -q tests/gpu
"$python" benchmarks/mfu.py "$@"
