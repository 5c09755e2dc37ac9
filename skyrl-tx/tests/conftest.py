import functools
import glob
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

os.environ |= {"TINKER_TELEMETRY": "0", "JAX_PLATFORMS": "cpu", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ.pop("TX_DATABASE_URL", None)

# Tiny models spend their time being compiled, most of it in LLVM's optimizer.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"

import jax
import tiny
from serving import Server
from tx.models.architecture import open_model
from tx.models.devices import configure_jax
from tx.models.loading import load_model
from tx.settings import ComputeSettings

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="session", autouse=True)
def compilations(tmp_path_factory):
    """One cache for every server that the tests start."""
    configure_jax(tmp_path_factory.mktemp("compiled"))
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: tiny.save_model(tmp_path_factory.mktemp(family), tiny.CONFIGS[family]()))


@pytest.fixture(scope="session")
def model_of(folder_of):
    @functools.cache
    def load(family, **settings):
        return load_model(open_model(str(folder_of(family))), ComputeSettings(**settings))

    return load


@pytest.fixture(scope="session")
def llama(folder_of):
    return folder_of("llama")


@pytest.fixture(scope="session")
def server(llama, folder_of, tmp_path_factory):
    """It serves every family, and Llama first."""
    flags = (
        "--max-lora-adapters",
        4,
        "--max-lora-rank",
        16,
        "--max-request-bytes",
        2**20,
        "--max-sequence-length",
        512,
    )
    others = [folder_of(family) for family in tiny.CONFIGS if family != "llama"]
    with Server(llama, tmp_path_factory.mktemp("server") / "state", *flags, others=others) as running:
        yield running


@pytest.fixture(scope="session")
def postgres():
    """A new server's URL for each database, on a Unix socket. scripts/install-postgres.sh installs its programs."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    assert found, "PostgreSQL is not installed; run scripts/install-postgres.sh"
    user = "postgres" if os.geteuid() == 0 else None  # it will not run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        run = functools.partial(subprocess.run, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)
        control = [Path(found).resolve().with_name("pg_ctl"), "-D", "data", "-w"]
        run([found, "-D", "data", "-U", "tx", "-A", "trust", "-E", "UTF8", "--no-sync"])
        run([*control, "-l", "log", "-o", f"-h '' -k {folder}", "start"])
        yield lambda database: f"postgresql://tx@/{database}?host={folder}"
        run([*control, "-m", "immediate", "stop"])


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.integrations)])
def database_env(request):
    if request.param == "sqlite":
        return {}
    import psycopg

    url_of, name = request.getfixturevalue("postgres"), f"tx_{uuid.uuid4().hex}"
    with psycopg.connect(url_of("postgres"), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return {"TX_DATABASE_URL": url_of(name)}
