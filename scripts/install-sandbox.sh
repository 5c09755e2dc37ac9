#!/usr/bin/env bash
# Installs bubblewrap, the sandbox of the code environments, if it is missing and that needs no password.
set -euo pipefail

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi; }

install_bubblewrap() {
  if command -v apt-get >/dev/null; then
    as_root apt-get update -qq && as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq bubblewrap
  elif command -v dnf >/dev/null; then
    as_root dnf install -y -q bubblewrap
  else
    return 1
  fi
}

works() { bwrap --unshare-all --ro-bind / / true; }

if ! command -v bwrap >/dev/null && ! install_bubblewrap >&2; then
  echo "warning: could not install bubblewrap; see docs/isolation.md" >&2
  exit 0
fi
# Ubuntu forbids user namespaces by default. That is changed only on GitHub's own throwaway machines.
if ! works 2>/dev/null && [ "${RUNNER_ENVIRONMENT:-}" = github-hosted ]; then
  as_root sysctl -q -w kernel.apparmor_restrict_unprivileged_userns=0 || true
fi
works || echo "warning: bubblewrap is installed but cannot make a sandbox; see docs/isolation.md" >&2
