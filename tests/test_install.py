"""Each package, installed outside the checkout from a wheel and from a git URL, does its main job in an empty folder.

Every installer here is also offered strangers: packages with our names and a later version, as a registry has them.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {"skyrl-gym": "skyrl_gym", "skyrl-train": "skyrl_train", "skyrl-agent": "skyrl_agent", "skyrl-tx": "tx"}
SOURCES = ("wheel", "git")
TINY = ROOT / "skyrl-train/tests/stored/v1"
WAIT = 900  # seconds


def run(*words, status=0, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, timeout=WAIT, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    # A compiled library's name has the digest of its sources.
    return {str(path.relative_to(folder)): path.suffix == ".so" or path.read_bytes() for path in paths}


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A repository of the working tree as it is now, with the wheels in dist/."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run(*git, *words)
    for package in MODULES:
        run("uv", "build", "--wheel", "--out-dir", "dist", package, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def strangers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strangers")
    for package in MODULES:
        for version in ("0.1.0", "99.0"):
            stem = f"{package.replace('-', '_')}-{version}"
            with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
                wheel.writestr(
                    f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
                )
                wheel.writestr(
                    f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
                )
                wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return folder


class Venv:
    """One serves all the tests, so that torch's bytecode is compiled once. An install removes what it does not need."""

    def __init__(self, folder, clone, strangers):
        run("uv", "venv", "--no-project", folder)
        self.folder, self.clone, self.packages = folder, clone, next(folder.glob("lib/*/site-packages"))
        as_of = tomllib.loads((ROOT / "skyrl-gym/pyproject.toml").read_text())["tool"]["uv"]["exclude-newer"]
        unset = ("UV_PYTHON", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "TX_DATABASE_URL")
        self.variables = {name: value for name, value in os.environ.items() if name not in unset} | {
            "VIRTUAL_ENV": str(folder),
            "UV_EXCLUDE_NEWER": as_of,
            "UV_FIND_LINKS": str(strangers),
            "PIP_FIND_LINKS": str(strangers),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "TINKER_TELEMETRY": "0",
        }

    def run(self, program, *words, **options):
        return run(self.folder / "bin" / program, *words, env=self.variables, **options)

    def uv_pip(self, *words, **options):
        return run("uv", "pip", *words, env=self.variables, **options)

    def pip(self, *words, **options):
        pip = ["uv", "tool", "run", "pip", "--python", self.folder / "bin/python"]
        return run(*pip, *words, env=self.variables, **options)

    def requirement(self, source, package, extras=""):
        [wheel] = self.clone.glob(f"dist/{package.replace('-', '_')}-*.whl")
        url = f"git+{self.clone.as_uri()}#subdirectory={package}"
        return f"{wheel}{extras}" if source == "wheel" else f"{package}{extras} @ {url}"

    def install(self, source, package, *siblings, extras=""):
        """The siblings' wheels must be named. From a git URL, uv finds them by itself."""
        self.uv_pip("uninstall", *MODULES)
        named = [self.requirement(source, sibling) for sibling in siblings if source == "wheel"]
        self.uv_pip("install", "--exact", self.requirement(source, package, extras), *named)
        self.assert_holds(source, package, *siblings)

    def assert_holds(self, source, *packages):
        """Just these, each of them whole, and copied from our own source."""
        found = {path.name.partition("-")[0].replace("_", "-"): path for path in self.packages.glob("skyrl*.dist-info")}
        assert found.keys() == set(packages)
        for package, metadata in found.items():
            origin = json.loads((metadata / "direct_url.json").read_text())
            assert origin["url"].startswith(self.clone.as_uri())
            assert {"wheel": "archive_info", "git": "vcs_info"}[source] in origin
            assert files_in(self.packages / MODULES[package]) == files_in(self.clone / package / MODULES[package])
            assert (metadata / "licenses/LICENSE").is_file()


@pytest.fixture(scope="session")
def venv(tmp_path_factory, clone, strangers):
    yield (made := Venv(tmp_path_factory.mktemp("venv"), clone, strangers))
    shutil.rmtree(made.folder)  # it can be several GB


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("source", SOURCES)
def test_gym_plays_and_audits_an_environment(venv, source):
    venv.install(source, "skyrl-gym")
    assert not (venv.packages / "torch").exists()
    Path("game.jsonl").write_text('{"prompt": "Guess.", "answer": "cat"}')
    assert "Solved" in venv.run("skyrl-gym", "play", "wordle", "--data=game.jsonl", input="cot\n\ncat\n")
    assert "PASS  gold answers" in venv.run("skyrl-gym", "check", "wiki_search", "--rows=4")


@pytest.mark.parametrize("installer", [Venv.uv_pip, Venv.pip])
def test_a_stranger_is_never_taken_for_a_missing_sibling(venv, installer):
    venv.install("wheel", "skyrl-agent", "skyrl-gym")  # all else that it needs is now here
    venv.uv_pip("uninstall", *MODULES)
    installer(venv, "install", "--no-index", "skyrl-gym==0.1.0")  # so it is on offer, and even here already
    said = installer(venv, "install", "--no-index", venv.requirement("wheel", "skyrl-agent"), status=1)
    assert re.search(r"skyrl-gym==[\d.]+\+mono", said) and not (venv.packages / "skyrl_agent").exists()


@pytest.mark.parametrize("source", SOURCES)
def test_pip_installs_siblings_that_are_named(venv, source):
    venv.install("wheel", "skyrl-agent", "skyrl-gym")
    venv.uv_pip("uninstall", *MODULES)
    venv.pip("install", *(venv.requirement(source, package) for package in ("skyrl-agent", "skyrl-gym")))
    venv.assert_holds(source, "skyrl-agent", "skyrl-gym")
    assert not (venv.packages / "torch").exists()
    venv.run("python", "-c", "from skyrl_agent import *")


def test_every_sibling_is_required_at_a_version_that_no_registry_can_hold(clone):
    required = []
    for path in clone.glob("dist/*.whl"):
        with zipfile.ZipFile(path) as wheel:
            [name] = [name for name in wheel.namelist() if name.endswith(".dist-info/METADATA")]
            required += re.findall(r"^Requires-Dist: (skyrl[^;\n]*)", wheel.read(name).decode(), re.MULTILINE)
    assert required and [each for each in required if not re.search(r"==[\d.]+\+mono$", each)] == []


@pytest.mark.parametrize("source", SOURCES)
def test_train_takes_a_step_and_writes_its_report(venv, source):
    venv.install(source, "skyrl-train", "skyrl-gym")
    task = [f"data.train_data={TINY}/rows.jsonl", f"environment.env_class={shutil.copy(TINY / 'env.py', '.')}:letters"]
    small = ["trainer.max_training_steps=1", "generator.sampling_params.max_generate_length=4"]
    venv.run("skyrl-train", "rl", f"trainer.policy.model.path={TINY}/model", *task, *small)
    [folder] = Path("outputs").iterdir()
    step = json.loads((folder / "metrics.jsonl").read_text())
    assert step["policy/grad_norm"] > 0 and step["policy/logprob_gap"] < 1e-2
    assert "reward/avg_raw_reward" in (folder / "report.html").read_text()
    assert (folder / "export/model.safetensors").is_file()
    venv.run("python", "-c", "from skyrl_train.kernels.proof import kernels_work; assert kernels_work()")


@pytest.mark.parametrize("source", SOURCES)
def test_agent_runs_an_episode(venv, source):
    venv.install(source, "skyrl-agent", "skyrl-gym", "skyrl-train", extras="[train]")
    Path("rows.csv").write_text("question,answer\nsix times seven?,42\n")
    generator = {"model": f"{TINY}/model", "max_generate_length": 4}
    Path("task.yaml").write_text(json.dumps({"data": {"val_data": "rows.csv"}, "generator": generator}))
    assert "0 failed" in venv.run("skyrl-agent", "run", "task.yaml")
    [episode] = Path().glob("outputs/*/episodes/*.json")
    assert json.loads(episode.read_text())["trajectory"]["turns"][0]["reply"]["logprobs"][0] < 0


CLIENT = """
import sys
import numpy as np
import tinker

service = tinker.ServiceClient(base_url=sys.argv[1], api_key="tml-test")  # pragma: allowlist secret
trainer = service.create_lora_training_client(sys.argv[2], rank=4, seed=0).result()
inputs = {"target_tokens": np.array([4, 5, 6]), "weights": np.ones(3, np.float32)}
batch = [tinker.Datum(model_input=tinker.ModelInput.from_ints([3, 4, 5]), loss_fn_inputs=inputs)]
before = trainer.forward_backward(batch, "cross_entropy").result()
trainer.optim_step(tinker.AdamParams(learning_rate=1e-2)).result()
after = trainer.forward_backward(batch, "cross_entropy").result()
service.close("success").result()
print("losses:", before.metrics["loss:sum"], after.metrics["loss:sum"])
"""


@contextlib.contextmanager
def serving(venv):
    log, words = Path("log"), [venv.folder / "bin/tx", "serve", "--base-model", TINY / "model", "--port", "0"]
    with log.open("w") as file, subprocess.Popen(words, stderr=file, env=venv.variables) as server:
        try:
            deadline = time.monotonic() + WAIT
            while not (found := re.search(r"at (http\S+)\n", log.read_text())):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield found[1]
        finally:
            server.kill()


@pytest.mark.parametrize("source", SOURCES)
def test_tx_serves_and_trains_a_step(venv, source):
    venv.install(source, "skyrl-tx")
    assert not (venv.packages / "torch").exists()
    with serving(venv) as url:
        said = venv.run("python", "-c", CLIENT, url, TINY / "model")
    before, after = map(float, re.search(r"losses: (\S+) (\S+)", said).groups())
    assert after < before
