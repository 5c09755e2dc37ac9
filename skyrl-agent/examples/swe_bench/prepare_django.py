"""Makes a workspace for the instance django__django-16255 with no container: `prepare_django.py FOLDER`.

Its patches apply to Django 4.1.3's source distribution, which pip fetches. It needs uv.
"""

import subprocess
import sys
import tarfile
from pathlib import Path


def prepare(folder: Path) -> None:
    """Writes `Django-4.1.3/` and its environment, `venv/`."""
    if (folder / "ready").exists():
        return
    python = str(folder / "venv/bin/python")
    download = ["download", "--quiet", "--no-deps", "--no-binary=Django", f"--dest={folder}", "Django==4.1.3"]
    for command in (
        ["uv", "venv", "--quiet", "--clear", "--python", sys.executable, str(folder / "venv")],
        ["uv", "pip", "install", "--quiet", "--python", python, "asgiref==3.8.1", "sqlparse==0.5.3", "pip"],
        [python, "-m", "pip", *download],
    ):
        subprocess.run(command, check=True, timeout=900)
    with tarfile.open(folder / "Django-4.1.3.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    # Django names a test by its docstring. The instance's PASS_TO_PASS has this one without the release's typo.
    tests = folder / "Django-4.1.3/tests/sitemaps_tests/test_http.py"
    tests.write_text(tests.read_text().replace("lastmod is ommitted when", "lastmod is omitted when"))
    (folder / "ready").touch()


if __name__ == "__main__":
    prepare(Path(sys.argv[1]).absolute())
