import dataclasses
import subprocess
import sys
import types

import pytest

import skyrl_gym
from skyrl_gym.envs import deregister, resolve
from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.error import ConfigError, RegistrationError
from skyrl_gym.metrics import aggregate_for_environment


class Keeper(BaseTextEnv):
    def __init__(self, env_config=None, extras=None):
        super().__init__()
        self.env_config = env_config

    @staticmethod
    def aggregate_metrics(metrics):
        return {"episodes": len(metrics)}


def test_register_make_deregister(capsys):
    skyrl_gym.register("keeper", Keeper, {"env_config": {"a": 1, "b": {"c": 2}}})
    config = skyrl_gym.make("keeper", env_config={"a": 3}).env_config
    assert (config.a, config["a"], config.b.c) == (3, 3, 2)
    skyrl_gym.pprint_registry()
    assert "keeper" in capsys.readouterr().out.split()
    with pytest.raises(RegistrationError, match="already registered"):
        skyrl_gym.register("keeper", Keeper)
    deregister("keeper")
    assert "keeper" not in skyrl_gym.registry


def test_mistyped_names_get_the_nearest():
    with pytest.raises(RegistrationError, match="Did you mean 'gsm8k'"):
        skyrl_gym.make("gsm8")
    with pytest.raises(ConfigError, match="no setting 'strict'"):
        skyrl_gym.make("gsm8k", env_config={"strict": True})


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "there is no file"), ("x = 1", "defines no 'Mine'"), ("\n1 / 0", r"ZeroDivisionError.*line 2")],
)
def test_a_file_that_cannot_be_loaded_says_why(tmp_path, source, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(RegistrationError, match=message):
        resolve(f"{tmp_path}/mine.py:Mine").load()


def python(code, cwd=None):
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True, check=True).stdout


def test_an_installed_package_offers_environments_by_entry_point(tmp_path):
    (tmp_path / "plugin.py").write_text("class Offered: pass")
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[skyrl_gym.envs]\noffered = plugin:Offered\n")
    assert python("import skyrl_gym; print(type(skyrl_gym.make('offered')).__name__)", tmp_path) == "Offered\n"


def test_importing_the_package_loads_no_other():
    code = (
        "import sys; before = set(sys.modules)\n"
        "import skyrl_gym, skyrl_gym.rollout, skyrl_gym.data, skyrl_gym.metrics, skyrl_gym.tools\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert [name for name in python(code).split() if not name.startswith("_")] == ["skyrl_gym"]


def test_metrics_are_joined_by_the_environment_or_by_their_mean():
    skyrl_gym.register("keeper", Keeper)
    episodes = [{"turns": 1, "note": "text"}, {"turns": 2, "solved": True}]
    assert aggregate_for_environment("keeper", episodes) == {"episodes": 2}
    assert aggregate_for_environment("gsm8k", episodes) == {"turns": 1.5, "solved": 1.0}


async def test_an_environment_is_a_context_manager():
    class Closes(Keeper):
        async def close(self):
            self.closed = True

    async with Closes() as env:
        pass
    assert env.closed
    with pytest.raises(TypeError, match="async with"), Closes():
        pass


@dataclasses.dataclass
class CreditSettings:
    partial_credit: bool = False
    env_class: str = "reverse_text"


@pytest.mark.parametrize(
    "settings",
    [
        {"env_class": "reverse_text", "partial_credit": False},
        types.SimpleNamespace(partial_credit=False),
        CreditSettings(),
    ],
)
def test_settings_may_name_the_environment_and_be_an_object(settings):
    extras = {"reward_spec": {"ground_truth": "cba"}}
    assert skyrl_gym.make("reverse_text", env_config={}, extras=extras).step("cbx")["reward"] > 0
    assert skyrl_gym.make("reverse_text", env_config=settings, extras=extras).step("cbx")["reward"] == 0
    scored = skyrl_gym.envs.reward_env(lambda reply, partial_credit=True: float(partial_credit))
    assert scored(env_config=settings).step("")["reward"] == 0


@pytest.mark.parametrize(
    ("settings", "message"), [(types.SimpleNamespace(partial=1), "did you mean"), ("text", "must be a mapping")]
)
def test_such_settings_are_checked_too(settings, message):
    with pytest.raises(skyrl_gym.error.ConfigError, match=message):
        skyrl_gym.make("reverse_text", env_config=settings, extras={"reward_spec": {"ground_truth": "cba"}})
