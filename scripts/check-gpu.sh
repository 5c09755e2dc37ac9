#!/usr/bin/env bash
# Checks skyrl-train and skyrl-tx on this machine's GPU, and ends with a table. docs/gpu.md explains it.
#   check-gpu.sh             on a real GPU; it needs no network once the wheels of --fetch are here
#   check-gpu.sh --pretend   on the tests' pretend device
#   check-gpu.sh --fetch     only downloads into .tools/gpu-wheels the small packages that a GPU machine may lack
# It runs in $PYTHON, or else skyrl-train's environment, or else python3. That needs torch, transformers and peft.
# tx's checks run in $TX_PYTHON, or else $PYTHON, or else skyrl-tx's environment, or else python3, with JAX and flax too.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-$root/skyrl-train/.venv/bin/python}
[ -n "${PYTHON:-}" ] || [ -x "$python" ] || python=python3
export TX_PYTHON=${TX_PYTHON:-${PYTHON:-$root/skyrl-tx/.venv/bin/python}}
command -v "$TX_PYTHON" >/dev/null || TX_PYTHON=$python
wheels=$root/.tools/gpu-wheels
small=(fastapi hypothesis jaxtyping pydantic pyrage pytest pytest-asyncio pytest-timeout tomli-w uvicorn zstandard)

pip() {
  local program=("$python" -m pip) pins=$root/.tools/gpu-check/pins.txt
  "${program[@]}" --version >/dev/null 2>&1 || program=(python3 -m pip --python "$python")
  mkdir -p "$(dirname "$pins")"
  grep -oE '^[a-z0-9.-]+==[^ ]+' "$root/skyrl-train/requirements.lock" >"$pins" # with hashes, pip would want them for all
  grep -oE '^pyrage==[^ ]+' "$root/skyrl-tx/requirements.lock" >>"$pins"
  "${program[@]}" "$@" --quiet --only-binary :all: --constraint "$pins"
}

if [ "${1:-}" = --fetch ]; then
  pip download --dest "$wheels" "${small[@]}"
  echo "Take $wheels along with the clone."
  exit
fi

# What is missing goes into a folder of ours, so that the environment stays as it is.
added=$root/.tools/gpu-check/$("$python" -c 'import sys; print(sys.prefix)' | cksum | cut -d' ' -f1)
export PYTHONPATH=$added:$root/skyrl-train:$root/skyrl-gym:$root/skyrl-train/tests${PYTHONPATH:+:$PYTHONPATH}
missing=()
for name in "${small[@]}"; do
  [ "$name" = pyrage ] && asked=$TX_PYTHON || asked=$python
  "$asked" -c "import importlib.util as u; exit(not u.find_spec('${name//-/_}'))" || missing+=("$name")
done
if [ ${#missing[@]} -gt 0 ]; then
  options=(--retries 1 --timeout 10)
  [ ! -d "$wheels" ] || options=(--no-index --find-links "$wheels")
  pip install --upgrade --target "$added" "${options[@]}" "${missing[@]}" ||
    echo "warning: could not install ${missing[*]}; run check-gpu.sh --fetch where there is a network" >&2
fi
exec "$python" "$root/scripts/check_gpu.py" "$@"
