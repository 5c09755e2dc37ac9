"""Setting up and locking, with a registry on loopback that refuses packages; and the real locks on other platforms."""

import functools
import http.server
import shutil
import subprocess
import threading
import zipfile
from pathlib import Path

import lock
import pytest

ROOT = Path(__file__).parents[1]
# Going back to an older `driver` would get around a refusal of `kernel`.
RELEASES = {"base-1": [], "base-2": [], "new-1": [], "kernel-1": [], "driver-1": [], "driver-2": ["kernel"]}
PROJECT = """
[project]
name = "ours"
version = "1"
dependencies = ["base"]
optional-dependencies = { dev = [], fast = ["driver"] }

[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = """
import shutil

def build_editable(folder, *unused, **others):
    return shutil.copy("ours-1-py3-none-any.whl", folder).rpartition("/")[2]
"""


def write_wheel(folder, release, needs):
    name, version = release.split("-")
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{release}-py3-none-any.whl", "w") as wheel:
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        wheel.writestr(f"{release}.dist-info/METADATA", "\n".join(lines + [f"Requires-Dist: {n}" for n in needs]))
        wheel.writestr(f"{release}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{release}.dist-info/RECORD", "")


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """The registry answers 403 to a path that ends in one of these."""
    endings = []

    class Registry(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(403) if self.path.endswith(tuple(endings)) else super().send_head()

    for release, needs in RELEASES.items():
        write_wheel(tmp_path / "registry" / release.partition("-")[0], release, needs)
    handler = functools.partial(Registry, directory=tmp_path / "registry")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("UV_NO_CACHE", "1")
        yield endings
        server.shutdown()


@pytest.fixture
def package(tmp_path, refused):
    """A package beside our scripts, locked while the registry refused nothing and had no second `base`."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    write_wheel(folder := tmp_path / "ours", "ours-1", ["base"])
    (folder / "backend.py").write_text(BACKEND)
    (folder / "pyproject.toml").write_text(PROJECT.replace('"base"', '"base==1"'))
    assert script(folder, "lock.sh").returncode == 0
    (folder / "pyproject.toml").write_text(PROJECT)
    return folder


def script(package, name, *words):
    return subprocess.run(["bash", package.parent / "scripts" / name, *words], capture_output=True, text=True)


def locked(package):
    return [line.split()[0] for line in (package / "requirements.lock").read_text().splitlines() if line[0] != " "]


@pytest.mark.parametrize("ending", ["/kernel/", "/driver/", "/kernel-1-py3-none-any.whl"])
def test_a_refusal_stops_neither_installing_nor_locking(package, refused, ending):
    refused.append(ending)
    assert (done := script(package, "install.sh", "ours", "dev")).returncode == 0, done.stderr
    assert {path.name for path in package.glob(".venv/lib/*/*/*.dist-info")} == {"base-1.dist-info", "ours-1.dist-info"}
    assert (done := script(package, "lock.sh", "--check")).returncode == 0 and "refuses" in done.stderr, done.stderr

    (package / "pyproject.toml").write_text(PROJECT.replace("dev = []", 'dev = ["new"]'))
    assert "out of date" in script(package, "lock.sh", "--check").stderr
    assert script(package, "lock.sh").returncode == 0
    assert locked(package) == ["base==1", "driver==2", "kernel==1", "new==1"]
    assert script(package, "lock.sh", "--upgrade").returncode == 0
    assert locked(package) == ["base==2", "driver==2", "kernel==1", "new==1"]


def test_a_new_floor_moves_a_pin_and_a_dropped_requirement_goes(package):
    (package / "pyproject.toml").write_text(PROJECT.replace('"base"', '"base>=2"').replace('"driver"', ""))
    assert script(package, "lock.sh", "--check").returncode == 1
    assert script(package, "lock.sh").returncode == 0 and locked(package) == ["base==2"]


def test_a_misspelt_requirement_is_no_refusal(package):
    (package / "pyproject.toml").write_text(PROJECT.replace('"base"', '"bsae"'))
    assert (done := script(package, "lock.sh")).returncode == 1 and "bsae" in done.stderr
    assert locked(package) == ["base==1", "driver==2", "kernel==1"]


def test_a_file_that_differs_from_the_lock_is_not_installed(package):
    write_wheel(package.parent / "registry/base", "base-1", ["new; sys_platform == 'other'"])
    assert "Hash mismatch" in script(package, "install.sh", "ours").stderr


PACKAGES = sorted(path.parent.name for path in ROOT.glob("*/pyproject.toml"))


@pytest.mark.parametrize("name", PACKAGES)
@pytest.mark.parametrize("python", ["3.12", "3.13"])
@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "x86_64-manylinux_2_28"])
def test_the_committed_versions_have_wheels_for(platform, python, name, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")
    options = ["--python-platform", platform, "--python-version", python, "--only-binary", ":all:"]
    pins = lock.read_pins((ROOT / name / "requirements.lock").read_text())
    found, _ = lock.resolve(ROOT / name, options, pins, strict=True)
    assert "pydantic" in found and (platform.endswith("darwin") or name != "skyrl-train") == ("triton" not in found)


@pytest.mark.parametrize("name", PACKAGES)
def test_uv_sync_resolves(name, tmp_path):
    """In a copy, where no uv.lock can stand in for the registry."""
    for path in [*ROOT.glob("*/pyproject.toml"), *ROOT.glob("*/README.md"), *ROOT.glob("*/LICENSE")]:
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / path.parent.name)
    words = ["uv", "sync", "--extra", "dev", "--dry-run"]
    done = subprocess.run(words, cwd=tmp_path / name, capture_output=True, text=True)
    assert done.returncode == 0 and "+ pytest==" in done.stderr, done.stderr
