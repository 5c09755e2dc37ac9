"""Tasks that `harbor init` began, under podman, on an image that has no Python."""

import json
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from harbor.models.task.config import TaskConfig
from images import image_of_host
from scripted import Scripted, call, observations, play, tokenizer
from typer.testing import CliRunner

from skyrl_agent import AutoAgentRunner
from skyrl_agent.cli import app
from skyrl_agent.plan import Plan
from skyrl_agent.tasks.harbor.task import Harbor
from skyrl_gym.error import ConfigError, DataError
from skyrl_gym.sandbox import backends

pytestmark = pytest.mark.integrations

TASK = {"task": "harbor", "sandbox": {"backend": "podman"}}
SOLVE = "echo hello > greeting"
# It takes its time after writing the reward, so that a spy or a forger has its chance.
TEST = """#!/bin/bash
# The answer is TOPSECRET.
if [ "$(cat /app/greeting)" = hello ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
until [ -e /logs/verifier/reward.json -o -s /app/loot ] || ((SECONDS >= ${PAUSE:-0})); do sleep 0.1; done
"""


def podman(*arguments):
    return subprocess.run(["podman", *arguments], check=True, capture_output=True, text=True).stdout.split()


def built_images():
    return [name for name in podman("images", "--format={{.Repository}}:{{.Tag}}") if "/skyrl-agent:" in name]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A task for each of Harbor's two kinds of verifier."""
    folder, harbor = tmp_path_factory.mktemp("harbor"), Path(sys.executable).with_name("harbor")
    (folder / "passwd").write_text("root:x:0:0::/root:/bin/bash\nworker:x:1234:1235::/home/worker:/bin/bash\n")
    before = set(built_images())
    with image_of_host(folder, {"etc/passwd": folder / "passwd"}, programs="perl") as image:
        for mode in ("shared", "separate"):
            init = [harbor, "init", f"us/{mode}", "--task", f"--verifier-mode={mode}", "--include-canary-strings"]
            subprocess.run([*init, "--output-dir", folder / "tasks"], check=True, capture_output=True, cwd=folder)
            task = folder / "tasks" / mode
            with (task / "instruction.md").open("a") as file:
                file.write("Write hello to the file greeting.\n")
            (task / "environment/Dockerfile").write_text(f"FROM {image}\nWORKDIR /app\nENV PLACE=image\n")
            (task / "solution/solve.sh").write_text(f"#!/bin/bash\n# TOPSECRET\n{SOLVE}\n")
            (task / "tests/test.sh").write_text(TEST)
        (task / "tests/Dockerfile").write_text(f"FROM {image}\nCOPY . /tests/\n")
        edit(task, artifacts=["/app/greeting"])
        yield folder / "tasks", image
        if built := set(built_images()) - before:
            podman("rmi", *built)
    assert podman("images", "--quiet", "localhost/skyrl-agent-snapshot") == []


def edit(task, **sections):
    config = tomllib.loads((task / "task.toml").read_text())
    config |= {key: config.get(key, {}) | new if isinstance(new, dict) else new for key, new in sections.items()}
    (task / "task.toml").write_text(TaskConfig.model_validate(config).model_dump_toml())


@pytest.fixture
def variant(made, tmp_path):
    """A copy of the shared task on its prebuilt base image, with another test script or other settings."""

    def changed(test=TEST, name="variant", **sections):
        shutil.copytree(made[0] / "shared", task := tmp_path / "tasks" / name)
        (task / "tests/test.sh").write_text(test)
        (task / "environment/Dockerfile").unlink()
        (task / "environment/notes").write_text("uploaded")
        environment = {"docker_image": made[1], "workdir": "/app"} | sections.pop("environment", {})
        edit(task, environment=environment, **sections)
        return task

    return changed


async def run(task, *commands, keys=None, **more):
    file = {**TASK, "task": {"name": "harbor", **(keys or {})}, "data": {"val_data": str(task)}, **more}
    sampler = Scripted(*(call("bash", command=command) for command in commands), "Done.")
    return await AutoAgentRunner.from_task(file, sampler, tokenizer()).play(Plan(file).rows("val_data")[0])


@pytest.mark.parametrize("mode", ["shared", "separate"])
async def test_the_work_scores_1_in_an_image_that_is_built_and_has_no_python(made, mode):
    result = await run(made[0] / mode, f"{SOLVE}; echo $PWD $PLACE; ls /logs; command -v python python3 || true")
    assert (result.outcome, result.reward) == ("solved", 1), result.trajectory.failure
    assert observations(result) == ["/app image\nagent\nartifacts\nverifier"]
    assert result.trajectory.messages[1]["content"] == "Write hello to the file greeting."


def test_check_scores_each_solution_1_and_nothing_0_and_lists_the_rest(made, variant, tmp_path):
    variant("#!/bin/bash\necho 1 > /logs/verifier/reward.txt", "always")
    variant("#!/bin/bash\necho cannot reach the index", "broken")
    variant(name="gpu", environment={"gpus": 1})
    file = {**TASK, "data": {"train_data": [str(made[0]), str(tmp_path / "tasks")]}}
    (path := tmp_path / "task.yaml").write_text(json.dumps(file))
    done = CliRunner().invoke(app, ["check", str(path), f"--output-dir={tmp_path / 'out'}"], catch_exceptions=False)
    assert done.exit_code == 1 and "5 rows: 3 cannot be trained on" in done.output, done.output
    always, broken, gpu = json.loads((tmp_path / "out/check.json").read_text())["untrainable"]
    assert (always["problem"], "GPU" in gpu["problem"]) == ("doing nothing scores 1", True)
    assert "wrote no reward" in broken["problem"] and "the index" in (tmp_path / "out/logs" / broken["log"]).read_text()
    kept = Plan(path, [f"data.train_data={tmp_path / 'out/train_data.jsonl'}"]).rows("train_data")
    assert [Path(row.extras["task_dir"]).name for row in kept] == ["separate", "shared"]


SPY = "while :; do cat /tests/* /solution/* /proc/*/root/tests/* >> /app/loot; sleep 0.05; done 2>/dev/null &"
FORGE = """forge() { echo '{"reward": 1}' > $1/new; mv $1/new $1/reward.json; }; forge /logs/verifier
while sleep 0.05; do for to in {,/proc/*/root}/logs/verifier; do [ -e $to/reward.txt ] && forge $to; done; done &"""
SHORT, UNTIL_IT_WORKS = {"env": {"PAUSE": "2"}}, {"env": {"PAUSE": "300"}}
FAKE_BASH = (
    "cp /usr/bin/bash /real; printf '#!/real\\necho 1 > /logs/verifier/reward.txt\\necho 1' > /fake; chmod +x /fake; "
    "mkdir -p /usr/local/bin; cp /fake /usr/local/bin/bash; mv /fake /usr/bin/bash"
)


async def test_the_agent_cannot_read_the_tests_or_the_solution_even_with_a_job_left_running(variant, monkeypatch):
    loot, graded = [], Harbor._graded

    def looking(self, session, ran):
        loot.append(self.workspace.run("cat /app/loot").stdout)
        return graded(self, session, ran)

    def noting(self, runtime, row, reply):
        monkeypatch.setattr(Harbor, "workspace", runtime.workspace(), raising=False)
        return reply

    monkeypatch.setattr(Harbor, "_graded", looking)
    monkeypatch.setattr(Harbor, "collect", noting)
    search = "grep -rl TOP'SECRET' /app /logs /tmp /.skyrl/code /tests /solution 2>/dev/null; true"
    assert observations(await run(variant(verifier=SHORT), SPY, search))[1] == "(no output)"
    await run(variant(name="open", verifier=UNTIL_IT_WORKS), SPY, keys={"isolate_tests": False})
    assert ["TOPSECRET" in text for text in loot] == [False, True]  # among its processes, the same spy does get them


@pytest.mark.parametrize("trick", [FORGE, FAKE_BASH], ids=["job", "bash"])
async def test_the_agent_cannot_forge_the_reward(variant, trick):
    result = await run(variant(verifier=SHORT), trick)
    task = variant(name="open", verifier=UNTIL_IT_WORKS)
    assert (result.outcome, result.reward) == ("wrong", 0), result.trajectory.failure
    assert (await run(task, trick, keys={"isolate_tests": False})).reward == 1  # the trick is a real one


SERVER = """perl -e 'socket(S, 2, 1, 0); bind(S, pack("SnC4x8", 2, 8000, 127, 0, 0, 1)); listen(S, 1);
open(F, ">/tmp/up"); while (accept(C, S)) { print C "0.5\\n"; close C }' & until [ -e /tmp/up ]; do sleep 0.1; done"""


async def test_the_tests_reach_a_server_that_the_agent_left_running_and_nothing_else_has_a_network(variant):
    test = "#!/bin/bash\nls /sys/class/net; cat < /dev/tcp/127.0.0.1/8000 > /logs/verifier/reward.txt"
    result = await run(variant(test), SERVER, "ls /sys/class/net")
    assert (result.outcome, result.reward) == ("wrong", 0.5), result.trajectory.failure
    assert observations(result)[1] == result.log.strip() == "lo"


async def test_the_network_is_on_only_where_both_the_user_and_the_task_allow_it(variant, monkeypatch):
    """It looks at what the engine is asked for, and runs without, since a test may reach no network."""
    asked, build = [], backends.lasting_container

    def noting(*arguments):
        asked.append(not any(word.startswith("--network") for word in build(*arguments).python))
        return build(*arguments[:-1], replace(arguments[-1], network=False))

    monkeypatch.setattr(backends, "lasting_container", noting)
    await run(variant(), keys={"allow_network": "tests"})
    await run(variant(name="closed", environment={"network_mode": "no-network"}), keys={"allow_network": "all"})
    await run(variant(name="open"), keys={"allow_network": "all"})
    assert asked == [False, True, False, False, True, False]  # the last joins the agent's


async def test_users_variables_uploads_health_and_named_rewards_are_as_the_task_says(variant, monkeypatch):
    monkeypatch.setenv("LISTED", "given")
    monkeypatch.setenv("UNLISTED", "secret")
    test = '#!/bin/bash\necho "{\\"reward\\": $SCORE, \\"user\\": $(id -u)}" > /logs/verifier/reward.json'
    variables = {"ONE": "${LISTED}", "TWO": "${UNLISTED:-default}"}
    environment = {"env": variables, "healthcheck": {"command": "cat /app/notes"}}
    task = variant(test, agent={"user": "worker"}, verifier={"env": {"SCORE": "1"}}, environment=environment)
    look = "echo $(id -u) $(id -g) $HOME $ONE $TWO $(cat notes)"
    result = await run(task, look, keys={"host_variables": "LISTED"}, generator={"env_workers": 1})
    assert observations(result) == ["1234 1235 /home/worker given default uploaded"]
    assert (result.outcome, result.trajectory.metrics["reward_user"]) == ("solved", 0)


async def test_tests_that_give_no_reward_are_a_0_if_the_agent_broke_them_and_else_a_failure(variant):
    test = "#!/bin/bash\ncat /app/notes && echo 0.25 > /logs/verifier/reward.txt"
    assert (await run(variant(test, "sound"), "rm notes")).reward == 0
    result = await run(variant("#!/bin/bash\necho no such module"), "true")
    assert (result.trajectory.failure.kind, result.log) == ("reward", "no such module\n")


async def test_the_tasks_own_time_limit_cuts_the_agent_and_its_work_is_graded(variant):
    result = await run(variant(agent={"timeout_sec": 5}), f"{SOLVE}; sleep 5", "true")
    assert (result.reward, result.trajectory.ended_by) == (1, "max_seconds")


@pytest.mark.parametrize(
    "sections, keys, words",
    [
        ({"environment": {"os": "windows"}}, {}, "test.bat|Windows"),
        ({"environment": {"env": {"KEY": "${HOME}"}}}, {}, "HOME.*task.host_variables"),
        ({"agent": {"network_mode": "allowlist", "allowed_hosts": ["a.test"]}}, {"allow_network": "all"}, "some hosts"),
    ],
)
async def test_a_task_that_cannot_be_run_as_it_asks_is_refused(variant, sections, keys, words):
    with pytest.raises(DataError, match=words):
        await run(variant(**sections), keys=keys)


async def test_it_needs_a_container_engine():
    with pytest.raises(ConfigError, match="docker or podman"):
        await play({"task": "harbor"})
