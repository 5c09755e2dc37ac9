"""Compiles the kernels when the package is built. The compiler is Zig's clang, which only the build installs.

This file imports nothing of ours, since hatch_build.py runs it before the package exists.
"""

import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
_SYSTEMS = {"linux": "linux-gnu.2.28", "darwin": "macos.13.0"}
_MACHINES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# By the names that torch has for what a processor can do.
VARIANTS = {
    "x86_64": {
        "AVX2": ["-mcpu=x86_64_v3", "-DLANES=8"],
        "AVX512": ["-mcpu=x86_64_v4", "-DLANES=16", "-mprefer-vector-width=512"],
        "avx512_bf16": ["-mcpu=x86_64_v4+avx512bf16", "-DLANES=16", "-mprefer-vector-width=512"],
    },
    "aarch64": {"NEON": ["-mcpu=baseline", "-DLANES=8"]},
}
_FLAGS = """-std=c++20 -O2 -shared -fPIC -s -nostdlib -fvisibility=hidden -fno-exceptions -fno-math-errno
    -ffp-contract=fast -fno-strict-aliasing -Wno-vla-cxx-extension"""


def variants() -> dict[str, list[str]]:
    """The compiler's options for each kind of processor that this platform may have."""
    machine, system = _MACHINES.get(platform.machine()), _SYSTEMS.get(sys.platform)
    if machine is None or system is None:
        return {}
    return {name: [f"--target={machine}-{system}", *options] for name, options in VARIANTS[machine].items()}


def library_path(variant: str) -> Path:
    """Its name has the digest of the sources, so that a checkout never runs the build of an older commit."""
    sources = sorted(path for path in FOLDER.iterdir() if path.suffix in (".h", ".cpp"))
    return FOLDER / f"{variant}-{hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:12]}.so"


def compile_library(path: Path, options: list[str]) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".building") as scratch:
        caches, made = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), scratch), Path(scratch, path.name)
        command = [sys.executable, "-m", "ziglang", "cc", *_FLAGS.split()]
        subprocess.run([*command, *options, FOLDER / "kernels.cpp", "-o", made], check=True, env=os.environ | caches)
        made.replace(path)


def build() -> list[Path]:
    """Compiles the libraries that are missing, and removes those of other sources."""
    wanted = {library_path(name): options for name, options in variants().items()}
    for path in {*FOLDER.glob("*.so")} - wanted.keys():
        path.unlink(missing_ok=True)
    for path, options in wanted.items():
        if not path.exists():
            compile_library(path, options)
    return [*wanted]
