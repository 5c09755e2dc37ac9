# Sourced by the other scripts. Puts uv on PATH and points it at Python 3.12 or 3.13. It installs uv if need be.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PACKAGES=(skyrl-gym skyrl-train skyrl-agent skyrl-tx)
# The layout of requirements.lock depends on uv's version, so every machine uses the same one.
UV_VERSION=0.13.15

fail() {
  echo "error: $*" >&2
  exit 1
}

# Goes to a package's folder, with the programs of its environment first on PATH.
activate() { cd "$ROOT/$1" && export PATH="$ROOT/$1/.venv/bin:$PATH"; }

has_uv() { [[ "$(uv --version 2>/dev/null) " == "uv $UV_VERSION "* ]]; }

install_uv() {
  command -v python3 >/dev/null || fail "install Python 3 or uv $UV_VERSION first"
  echo "Installing uv $UV_VERSION into .tools/" >&2
  local into="$ROOT/.tools/uv"
  rm -rf "$into"
  if python3 -m pip --version >/dev/null 2>&1; then
    python3 -m pip install --quiet --target "$into" "uv==$UV_VERSION" >&2
  else
    python3 -m venv "$into" >&2 && "$into/bin/pip" install --quiet "uv==$UV_VERSION" >&2
  fi || fail "could not install uv; install pip for python3, or uv $UV_VERSION itself"
  hash -r
}

find_python() {
  local version candidate
  for version in 3.12 3.13; do
    uv python find --no-project --system "$version" 2>/dev/null && return
    # uv does not look among pyenv's interpreters.
    for candidate in "$(pyenv root 2>/dev/null || echo "$HOME/.pyenv")/versions/$version"*/bin/python3; do
      [ -x "$candidate" ] && echo "$candidate" && return
    done
  done
  echo 3.12 # uv downloads it
}

export PATH="$ROOT/.tools/uv/bin:$PATH"
unset VIRTUAL_ENV
unset PYTHONDONTWRITEBYTECODE # or every command compiles torch and transformers anew
has_uv || install_uv
UV_PYTHON=${UV_PYTHON:-$(find_python)}
export UV_PYTHON
