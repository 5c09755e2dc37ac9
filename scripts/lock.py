"""Writes each package's requirements*.lock from its pyproject.toml. Run it as `bash scripts/lock.sh`.

A version that a lock has already is kept. A package that the registry refuses keeps its lines, and stops nothing.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence, Set
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENGINES = ("sglang", "vllm")  # each pins an older torch, so it has a lock of its own
ACCELERATORS = ("gpu", "tpu")  # JAX pins their versions itself
OLDEST_PYTHON = "3.12"

type Pins = dict[str, str]  # a lock's lines, by package

_ENTRY = re.compile(r"^([\w.-]+)==.*\n(?: .*\n)*", re.MULTILINE)
# How uv reports a package, a version and a file that the registry does not serve.
_REFUSED = re.compile(
    r"([\w.-]+)(?:\{[^}]*\})? was not found in the package registry"
    r"|there is no version of ([\w.-]+)"
    r"|\(403 Forbidden\) for url \(\S*/([\w.-]+?)-\d[^/ ]*\)"
)


class Unresolvable(Exception):
    """With uv's own account of why."""


def locks_of(package: Path) -> dict[Path, list[str]]:
    """Each lock, with the extras that it covers."""
    extras = tomllib.loads((package / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    own = {package / f"requirements-{engine}.lock": [engine] for engine in ENGINES if engine in extras}
    return {package / "requirements.lock": [name for name in extras if name not in (*ENGINES, *ACCELERATORS)], **own}


def read_pins(text: str) -> Pins:
    pins: Pins = {}
    for entry in _ENTRY.finditer(text):
        pins[entry[1]] = pins.get(entry[1], "") + entry[0]
    return pins


def resolve(
    package: Path, options: Sequence[str], pins: Pins, *, strict: bool, refused: Set[str] = frozenset()
) -> tuple[Pins, Set[str]]:
    """The new pins, and those of the old ones that the registry refuses. Unless `strict`, an old pin may give way."""
    with tempfile.TemporaryDirectory() as folder:
        old, new, excluded = (Path(folder, name) for name in ("old.txt", "new.txt", "excluded.txt"))
        words = ["uv", "pip", "compile", "pyproject.toml", "--quiet", "--no-header", "--no-annotate", *options]
        words += ["--generate-hashes", "--output-file", str(new), "--excludes", str(excluded)]
        words += ["--constraints", str(old)] if strict else []
        while True:
            for file in (old, new):  # uv prefers the versions in the file that it overwrites
                file.write_text("".join(pins.values()))
            excluded.write_text("\n".join(refused))
            done = subprocess.run(words, cwd=package, capture_output=True, text=True)
            if done.returncode == 0:
                return read_pins(new.read_text()), refused
            named = {
                "".join(found).lower().replace("_", "-") for found in _REFUSED.findall(" ".join(done.stderr.split()))
            }
            if not (more := named & pins.keys() - refused):
                raise Unresolvable(done.stderr)
            refused = refused | more


def lock_text(lock: Path, extras: Sequence[str], *, upgrade: bool = False) -> str:
    old = read_pins(lock.read_text()) if lock.exists() else {}
    options = ["--universal", "--python-version", OLDEST_PYTHON, *(f"--extra={extra}" for extra in extras)]
    try:
        # Strictly at first, or uv would get around a refusal by going back to releases that do without the package.
        new, refused = resolve(lock.parent, options, old, strict=True)
    except Unresolvable:
        new, refused = resolve(lock.parent, options, old, strict=False)
    if upgrade:
        new, refused = resolve(lock.parent, [*options, "--upgrade"], old, strict=False, refused=refused)
    if refused:
        print(f"warning: the registry refuses {', '.join(sorted(refused))}; {lock} keeps its lines", file=sys.stderr)
        new = old | new  # which other packages it alone needs cannot be known
    return "".join(new[name] for name in sorted(new))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", type=Path, help="folders; default: all four")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="write nothing, and fail if a lock is out of date")
    mode.add_argument("--upgrade", action="store_true", help="take the newest versions up to exclude-newer")
    options, problems = parser.parse_args(), []
    for package in options.packages or sorted(path.parent for path in ROOT.glob("*/pyproject.toml")):
        for lock, extras in locks_of(package).items():
            try:
                text = lock_text(lock, extras, upgrade=options.upgrade)
            except Unresolvable as error:
                problems.append(f"error: {lock} cannot be resolved:\n{error}")
                continue
            if not options.check:
                lock.write_text(text)
            elif not lock.exists() or text != lock.read_text():
                problems.append(f"error: {lock} is out of date; run bash scripts/lock.sh")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
