"""Whole runs with a teacher, and with replay."""

import contextlib

import httpx
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from conftest import ENVS
from servers import PATIENCE, native_server
from typer.testing import CliRunner

from skyrl_train import load_config, train
from skyrl_train.entrypoints.cli import app
from skyrl_train.error import ConfigError, ModelError
from skyrl_train.placement.launcher import Child, Command

KL = "opd/reverse_kl"
SUPPORT = ["trainer.algorithm.enable_sample_support_replay=true", "generator.sampling_params.top_p=0.7"]
ROUTES = "generator.enable_return_routed_experts=true"
TWO_TURNS = f"environment.env_class={ENVS}:Twice"


@pytest.fixture
def teacher(tiny_model):
    return f"trainer.teacher.model={tiny_model(seed=1)}"


@contextlib.contextmanager
def serving(model):
    """In a process of its own, since an update holds this one's compute thread while it waits for the teacher."""
    words = ["{python}", "-m", "skyrl_train", "inference", f"trainer.policy.model.path={model}", "trainer.device=cpu"]
    child = Child("teacher", Command([*words, "--port", "{port}"]), "127.0.0.1", None, {"OMP_NUM_THREADS": "1"})
    try:
        with httpx.Client(transport=httpx.HTTPTransport(retries=9), timeout=PATIENCE) as client:
            client.get(f"{child.url}/health").raise_for_status()
        yield child
    finally:
        child.stop()


def series(run, key):
    return [line[key] for line in run.metrics if key in line]


@pytest.mark.parametrize("exact", [False, True])
def test_rows_need_no_environment_and_the_console_shows_the_kl(arguments, teacher, exact):
    settings = [each for each in arguments if not each.startswith("environment.")]
    settings += [teacher, f"trainer.algorithm.opd.exact_kl={exact}", "trainer.max_training_steps=25"]
    settings += ["trainer.policy.optimizer_config.lr=3e-3", "generator.eval_sampling_params.temperature=1"]
    shown = CliRunner().invoke(app, ["rl", *settings], catch_exceptions=False).output
    assert "KL from the teacher 0." in shown and "held-out KL after 25 steps" in shown
    assert "reward 0" not in shown and "score" not in shown
    run = train(load_config(settings))  # which has ended, so this only reads it
    assert sum(series(run, KL)[-5:]) < 0.7 * sum(series(run, KL)[:5])


def test_each_tokens_advantage_is_the_rewards_less_the_kl(configure, teacher, tiny_model, tmp_path):
    def episodes(name, *settings):
        run = train(
            configure(TWO_TURNS, "trainer.max_training_steps=1", f"trainer.output_dir={tmp_path / name}", *settings)
        )
        return [row for row in pq.read_table(run.folder / "episodes").to_pylist() if row["phase"] == "train"]

    rewarded, pure = episodes("rewarded"), episodes("pure", teacher, "trainer.algorithm.opd.kl_coef=0.5")
    both = episodes("both", teacher, "trainer.algorithm.opd={kl_coef: 0.5, use_task_reward: true}")
    stock = [tiny.stock(tiny_model(seed=seed)) for seed in (0, 1)]
    for alone, taught, mixed in zip(rewarded, pure, both, strict=True):
        targets = [at for at, carries in enumerate(taught["loss_mask"]) if carries]
        ours, theirs = (tiny.stock_logprobs(model, taught["token_ids"], targets).detach() for model in stock)
        found = [[row["advantages"][at] for at in targets] for row in (taught, mixed)]
        expected = -0.5 * (ours - theirs) + torch.tensor([[0], [alone["advantage"]]])
        torch.testing.assert_close(torch.tensor(found), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_teacher_behind_a_url_teaches_as_one_in_the_process(configure, teacher, tiny_model, tmp_path):
    settings = [teacher, TWO_TURNS, "generator.sampling_params.temperature=0.8", "trainer.max_training_steps=2"]
    local = train(configure(*settings, f"trainer.output_dir={tmp_path / 'local'}"))
    with serving(tiny_model(seed=1)) as server:
        served = train(configure(*settings, f"trainer.teacher.server_url={server.url}"))
        other = f"trainer.teacher={{model: {tiny_model('qwen3')}, server_url: '{server.url}'}}"
        with pytest.raises(ConfigError, match="the teacher at .* serves .*, and its model is"):
            train(configure(other, f"trainer.output_dir={tmp_path / 'other'}"))
    for key in (KL, "policy/grad_norm"):
        assert series(served, key) == pytest.approx(series(local, key), rel=1e-3)
    with pytest.raises(ConfigError, match=f"the teacher at {server.url} "):
        train(configure(*settings, f"trainer.teacher.server_url={server.url}", f"trainer.output_dir={tmp_path / 'no'}"))


@pytest.mark.parametrize("chosen", [None, "same"])
def test_a_row_chooses_its_teacher(configure, teacher, tiny_model, write_rows, chosen):
    rows = write_rows([{"prompt": "say", "row": row, "teacher": chosen} for row in range(2)])
    settings = [f"data.train_data={rows}", f"trainer.teacher.others.same={tiny_model()}"]
    [kl] = series(train(configure(teacher, *settings, "trainer.max_training_steps=1")), KL)
    assert abs(kl) < 1e-5 if chosen else kl > 0.05


def test_an_asynchronous_run_with_a_teacher_resumes(configure, teacher):
    settings = [teacher, TWO_TURNS, "trainer.max_staleness=1", "trainer.policy.model.lora.rank=2"]
    train(configure(*settings))
    run = train(configure(*settings, "trainer.max_training_steps=5"))
    assert len(series(run, KL)) == 5 and min(series(run, "policy/grad_norm")) > 0


def test_a_teacher_that_cannot_work_is_refused(configure, teacher, write_rows, tmp_path):
    tiny.save(tmp_path / "other")
    (tokenizer := tiny.tokenizer()).add_tokens(["new"])
    tokenizer.save_pretrained(tmp_path / "other")
    with pytest.raises(ModelError, match="trainer.teacher.model: .* has another vocabulary"):
        train(configure(f"trainer.teacher.model={tmp_path / 'other'}"))
    rows = write_rows([{"prompt": "say", "row": 0, "teacher": "maths"}] * 2)
    for settings, cause in {
        f"data.train_data={rows}": "has the teacher 'maths', and trainer.teacher.others names none",
        "trainer={algorithm: {opd: {exact_kl: true}}, teacher: {server_url: '127.0.0.1:1'}}": "behind a URL",
        "trainer.algorithm.advantage_estimator=rloo": "rewards count only if",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            train(configure(teacher, settings))


@pytest.mark.parametrize("turns", ["", "generator.step_wise_trajectories=true", "trainer.max_staleness=1"])
def test_a_run_replays_sets_and_routes_over_several_turns(configure, tiny_model, caplog, turns):
    model = f"trainer.policy.model.path={tiny_model('qwen3_moe')}"
    kl = "trainer.algorithm.use_kl_loss=true"
    run = train(configure(model, TWO_TURNS, *SUPPORT, ROUTES, kl, *filter(None, [turns])))
    assert max(series(run, "policy/logprob_gap")) < 1e-4 and abs(series(run, "policy/ref_kl")[0]) < 1e-6
    assert all(1 < size < 30 for size in series(run, "replay/support_size"))
    assert series(run, "replay/route_conflicts")[0] == 0 and "bias the gradient" not in caplog.text


def test_a_server_sends_what_the_engine_in_the_process_does(configure, tiny_model, tmp_path):
    model = tiny_model("qwen3_moe")
    settings = [f"trainer.policy.model.path={model}", TWO_TURNS, *SUPPORT, ROUTES, "trainer.max_training_steps=1"]
    local = train(configure(*settings, f"trainer.output_dir={tmp_path / 'local'}"))
    with contextlib.closing(native_server(model, ROUTES)) as server:
        served = train(configure(*settings, f"generator.remote_inference_engine_urls=[{server.url}]"))
    for key in ("replay/support_size", "replay/route_conflicts", "policy/grad_norm"):
        assert series(served, key) == pytest.approx(series(local, key), rel=1e-3)


def test_a_run_that_truncates_without_replay_says_so_once(configure, caplog):
    run = train(configure(SUPPORT[1]))
    assert caplog.text.count("top-k and top-p bias the gradient") == 1 and not series(run, "replay/support_size")


def test_there_must_be_something_to_replay(configure):
    for setting, cause in {SUPPORT[0]: "has neither top_k nor top_p", ROUTES: "a 'llama' model has no experts"}.items():
        with pytest.raises(ConfigError, match=cause):
            train(configure(setting))
