import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import families
import pytest
import tiny
import torch
from hypothesis import settings

from skyrl_train import load_config
from skyrl_train.models.loading import import_bitsandbytes

import_bitsandbytes()  # before a test's own use of peft does
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny tensors gain nothing from more, and lose much when the cores are busy
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # without bytecode, each command spends 10 s compiling torch

ENVS = Path(__file__).with_name("envs.py")
COMMAND = str(Path(sys.executable).with_name("skyrl-train"))


@pytest.fixture(autouse=True)
def one_thread_for_tiny_models(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny model of an architecture."""

    @functools.cache
    def folder(architecture="llama", seed=0):
        return tiny.save(tmp_path_factory.mktemp(architecture), architecture, seed)

    return folder


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    """Gives the folder of a tiny model of any type, whose windows are shorter than the tests' prompts."""
    return functools.cache(lambda model_type: families.save(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    """Gives the folder of a tiny image-text model, with its processor."""
    import seeing

    return functools.cache(lambda family: seeing.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("SKYRL_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no data in {folder}; set SKYRL_TEST_DATA")
    return folder


@pytest.fixture
def write_rows(tmp_path):
    def write(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def arguments(tmp_path, tiny_model, write_rows):
    """The settings of a small run in `tmp_path / "run"`."""
    rows = write_rows([{"prompt": f"say {index}", "row": index} for index in range(6)], "six.jsonl")
    return [
        f"data.train_data={rows}",
        f"data.val_data={rows}",
        f"environment.env_class={ENVS}:Letter",
        f"trainer.policy.model.path={tiny_model()}",
        f"trainer.output_dir={tmp_path / 'run'}",
        "trainer.device=cpu",
        "trainer.policy.optimizer_config.lr=1e-2",
        "trainer.train_batch_size=2",
        "trainer.max_training_steps=3",
        "generator.n_samples_per_prompt=8",
        "generator.sampling_params.max_generate_length=4",
        "generator.kv_cache_tokens=4096",
    ]


@pytest.fixture
def configure(arguments):
    return lambda *overrides: load_config([*arguments, *overrides])


@pytest.fixture
def start():
    """Starts the installed command, and ends it with the test."""
    started = []

    def start(*words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([COMMAND, *map(str, words)], **pipes | options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def command(start):
    def run(*words, **options):
        process = start(*words, **options)
        stdout, stderr = process.communicate(timeout=900)
        return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)

    return run
