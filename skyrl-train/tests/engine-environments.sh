#!/usr/bin/env bash
# Makes the environments that the `sglang` and `vllm` tests need, under .tools/: engine-environments.sh [sglang] [vllm]
# They leave out the GPU kernels, so they serve only these tests. One that is up to date is kept.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/setup.sh"

declare -A VERSIONS=([sglang]=0.5.23 [vllm]=0.35.0)
AS_OF=2026-12-20T00:00:00Z # fixes the versions of all that they depend on
GPU_ONLY=(
  flash-attn-4 flashinfer-python humming-kernels nccl-extensions nvidia-cudnn-frontend nvidia-cutlass-dsl nvidia-mathdx
  nvshmem4py-cu13 pynvvideocodec quack-kernels sgl-deep-ep sgl-deep-gemm sglang-kernel tilelang tokenspeed-mla
)
STAMP=$(cksum <"${BASH_SOURCE[0]}")

[ $# -gt 0 ] || set -- "${!VERSIONS[@]}"
for name in "$@"; do
  [ -n "${VERSIONS[$name]:-}" ] || fail "unknown engine '$name'; there are ${!VERSIONS[*]}"
  into="${SKYRL_TEST_TOOLS:-$ROOT/.tools}/$name"
  [ "$(cat "$into/stamp" 2>/dev/null)" != "$STAMP" ] || continue
  echo "Installing $name ${VERSIONS[$name]} into $into" >&2
  rm -rf "$into"
  uv venv --quiet --no-project "$into"
  printf '%s\n' "${GPU_ONLY[@]}" >"$into/excluded.txt"
  uv pip install --quiet --no-config --python "$into/bin/python" --exclude-newer "$AS_OF" \
    --excludes "$into/excluded.txt" "$name==${VERSIONS[$name]}"
  if [ "$name" = sglang ]; then
    # On a CPU, SGLang imports this kernel of vLLM's and never calls it.
    packages=$(echo "$into"/lib/python3.*/site-packages)
    stub="$packages/vllm"
    mkdir "$stub"
    touch "$stub/__init__.py"
    printf 'def rotary_embedding(*arguments, **options):\n    raise AssertionError("no kernel")\n' >"$stub/_custom_ops.py"
    # Its LoRA runs on a CPU but for pinning memory, which needs a GPU's driver.
    lora="$packages/sglang/srt/lora"
    sed -i 's/pin_memory=True/pin_memory=False/; s/\.pin_memory()//' "$lora/layers.py" "$lora/backend/torch_backend.py"
  fi
  echo "$STAMP" >"$into/stamp"
done
