"""Whole runs in which sampling runs ahead, and what keeps a long run going."""

import asyncio
import json
import math
import random
import signal

import pytest

from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_train import train
from skyrl_train.algorithms import LossTerms, register_policy_loss
from skyrl_train.error import CheckpointError, ConfigError, LearnerLost, TrainingError
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.methods.rl import Reinforcement

AHEAD = ["trainer.max_staleness=2", "trainer.asynchrony.mode=fixed", "data.val_data=[]"]


class Counting(BaseTextEnv):
    """Three turns with a long-tailed delay. It knows how many it has had, so a restart would show."""

    never_blocks = True

    def __init__(self, env_config, extras):
        super().__init__()

    async def step(self, action):
        self.turns += 1
        await asyncio.sleep(min(random.lognormvariate(-5.5, 1.5), 0.2))
        observations = [{"role": "user", "content": str(self.turns)}]
        return {"observations": observations, "reward": action.count("a") / 12, "done": self.turns == 3}


class Stubborn(Counting):
    """After the first episodes it hangs, and then it hangs in closing."""

    never_blocks, made = True, 0

    def __init__(self, env_config, extras):
        super().__init__(env_config, extras)
        Stubborn.made += 1
        self.hangs = Stubborn.made > 48 and not env_config.get("mended")

    async def step(self, action):
        await asyncio.sleep(3600 * self.hangs)
        return {"observations": [], "reward": action.count("a"), "done": True}

    async def close(self):
        await asyncio.sleep(3600 * self.hangs)


class Flat:
    """A generator of public SkyRL's kind, which records no versions."""

    def __init__(self, config, tokenizer, engine):
        self.engine = engine

    async def generate(self, input_batch):
        asked = (self.engine.sample([1, 5], input_batch["sampling_params"]) for _ in input_batch["prompts"])
        replies = await asyncio.gather(*asked)
        return {
            "prompt_token_ids": [[1, 5]] * len(replies),
            "response_ids": [reply.ids for reply in replies],
            "rewards": [float(sum(reply.ids)) for reply in replies],
            "loss_masks": [[1] * len(reply.ids) for reply in replies],
            "rollout_logprobs": [reply.logprobs for reply in replies],
            "rollout_metrics": {"rows": len({name.instance_id for name in input_batch["trajectory_ids"]})},
        }


@pytest.fixture
def trained(monkeypatch):
    """Each group that an update was given, and the learner's version then."""
    update, found = Reinforcement.update, []

    def noting(self, batch, step, last_step):
        found.extend((group, step - 1) for group in batch.items)
        return update(self, batch, step, last_step)

    monkeypatch.setattr(Reinforcement, "update", noting)
    return found


def test_an_adaptive_run_learns_checks_its_sampler_and_draws_its_controller(configure, monkeypatch):
    monkeypatch.delattr(NativeEngine, "sleep")
    result = train(configure("trainer.max_staleness=4", "trainer.max_training_steps=25"))
    lines = result.metrics[1:]
    assert result.metrics[0]["eval/all/avg_score"] < 0.1 and lines[-1]["eval/all/avg_score"] > 0.9
    assert max(line["policy/logprob_gap_max"] for line in lines) < 1e-4 < max(line["staleness/kl"] for line in lines)
    assert 0 < max(line["staleness/max_version_gap"] for line in lines) <= 4
    assert len({line["control/batches_ahead"] for line in lines}) > 1
    assert any(line["policy/correction_weight"] != pytest.approx(1) for line in lines)
    page = (result.folder / "report.html").read_text()
    assert all(f'"{key}":[[[1,2,3,' in page for key in ("engines idle", "control/ceiling", "control/batches_ahead"))
    assert all(f'"title":"{title}"' in page for title in ("Idle share of a step", "Staleness", "Versions"))


@pytest.mark.parametrize(
    "settings",
    [
        ["trainer.asynchrony.mode=april", "trainer.algorithm.preset=ppo", "trainer.policy_mini_batch_size=1"],
        ["trainer.policy.model.lora.rank=2", "trainer.algorithm.dynamic_sampling.type=filter"],
        ["generator.step_wise_trajectories=true", "trainer.algorithm.preset=gspo", "generator.lockstep=true"],
    ],
)
def test_episodes_go_on_across_versions_and_none_is_too_old(configure, trained, settings):
    counting = [f"environment.env_class={__file__}:Counting", "trainer.max_training_steps=6"]
    lines = train(configure(*AHEAD, *counting, *settings)).metrics
    spans = [
        [learner - version for turn in trajectory.turns for version in turn.reply.versions]
        for group, learner in trained
        for trajectory in group.scored
    ]
    assert {age for span in spans for age in span} <= {0, 1, 2} and max(map(max, spans)) > 0
    assert all(line["episodes/Counting/turns"] == 3 * line["episodes/Counting/count"] for line in lines)
    assert max(line["policy/logprob_gap_max"] for line in lines) < 1e-4


def test_an_engine_that_misses_an_update_is_caught_though_every_batch_is_stale(configure, monkeypatch, trained):
    update, kept = NativeEngine.update_weights, {}

    async def only_the_first(self, weights, version):
        kept.update({} if kept else {name: tensor.clone() for name, tensor in weights.items()})
        await update(self, kept, version)

    async def after_all_is_sampled(self, cursor, step, collect=Reinforcement.collect):
        batch = await collect(self, cursor, step)
        while "0 groups in flight" not in self.waits_for():
            await asyncio.sleep(0.01)
        return batch

    monkeypatch.setattr(NativeEngine, "update_weights", only_the_first)
    monkeypatch.setattr(Reinforcement, "collect", after_all_is_sampled)
    with pytest.raises(TrainingError, match="logprob_gap.stop"):
        train(configure(*AHEAD, "generator.weight_sync_check=false"))  # which would find it sooner
    assert {group.version for group, _ in trained} == {0} and trained[-1][1] > 0


def test_a_users_generator_is_called_for_each_group(configure):
    lines = train(
        configure(*AHEAD, f"generator.generator_class={__file__}:Flat", "trainer.max_training_steps=6")
    ).metrics
    assert [line["rows"] for line in lines] == [1] * 6
    assert 0 < max(line["staleness/max_version_gap"] for line in lines) <= 2


def test_a_run_may_change_its_bound_on_resuming_and_trains_each_row_once_an_epoch(configure, trained):
    for bound, steps in ((2, 1), (0, 2), (4, 4), (0, 5), (1, "null")):
        limits = [f"trainer.max_staleness={bound}", f"trainer.max_training_steps={steps}", "trainer.epochs=3"]
        train(configure(*limits, "data.val_data=[]"))
    assert sorted(group.ref for group, _ in trained) == [(epoch, row) for epoch in range(3) for row in range(6)]


@pytest.mark.slow
def test_sigterm_saves_and_exits_and_the_run_goes_on(arguments, configure, start, tmp_path, trained):
    settings = [*AHEAD, "trainer.max_training_steps=null", "trainer.epochs=3", "trainer.stall_seconds=0.2"]
    settings += ["trainer.ckpt_interval=0", f"environment.env_class={__file__}:Stubborn"]
    process = start("rl", *arguments, *settings)
    stall = next(line for line in process.stderr if "after step 3 the run has been sampling" in line)
    assert "groups in flight" in stall and "six.jsonl, line" in stall
    process.send_signal(signal.SIGTERM)
    said = process.communicate(timeout=120)[1]
    [checkpoint] = (tmp_path / "run" / "checkpoints").iterdir()
    assert process.returncode == 143 and f"saved up to {checkpoint}" in said and "Traceback" not in said
    owed = json.loads((checkpoint / "controller.json").read_text())["owed"]
    assert train(configure(*settings, "environment.skyrl_gym.Stubborn.mended=true")).step == 9
    assert len(owed) >= 4 and {*map(tuple, owed)} <= {group.ref for group, _ in trained}


def failing_at(monkeypatch, update, error):
    forward_backward = TorchLearner.forward_backward

    def failing(self, *arguments):
        if self.updates + 1 == update:
            raise error
        return forward_backward(self, *arguments)

    monkeypatch.setattr(TorchLearner, "forward_backward", failing)


def test_nothing_is_saved_after_a_learner_is_lost(configure, monkeypatch, tmp_path):
    failing_at(monkeypatch, 2, LearnerLost("rank 1 died"))
    monkeypatch.setattr(TorchLearner, "save", lambda *given, **options: pytest.fail("it tried to save"))
    with pytest.raises(LearnerLost):
        train(configure(*AHEAD))


def test_a_failed_save_does_not_hide_the_error(configure, monkeypatch, caplog):
    def no_space(*unused, **options):
        raise CheckpointError("no space left")

    failing_at(monkeypatch, 2, MemoryError())
    monkeypatch.setattr(TorchLearner, "save", no_space)
    with pytest.raises(MemoryError):
        train(configure(*AHEAD))
    assert "step 1 could not be saved: no space left" in caplog.text


def test_a_gradient_that_is_not_finite_is_skipped_until_it_keeps_coming(configure, tmp_path):
    bad = iter([False, True, False, *[True] * 99])

    @register_policy_loss("now_and_then_infinite")
    def loss(inputs, config):
        return LossTerms(-inputs.advantages * inputs.logprobs * (math.inf if next(bad) else 1))

    with pytest.raises(TrainingError, match="gradient was not finite 5 times in a row"):
        train(configure("trainer.algorithm.policy_loss_type=now_and_then_infinite", "trainer.max_training_steps=20"))
    lines = [*map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())][1:]
    assert [line.get("policy/skipped_updates", 0) for line in lines] == [0, 1, 0, 1, 1, 1, 1]
    assert all(math.isfinite(line["policy/logprob_gap"]) for line in lines)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["trainer.asynchrony.mode=april"], "max_staleness is 0"),
        ([*AHEAD, "trainer.asynchrony.target=0.1"], "mode is not adaptive"),
        (["trainer.max_staleness=1", "trainer.asynchrony.target=0.9"], "must be under ceiling"),
        (["trainer.max_staleness=1", "trainer.asynchrony={mode: april, oversampling: 2}"], "too old"),
        ([*AHEAD, "trainer.algorithm={preset: aipo, off_policy_correction: {tis_ratio_type: token}}"], "correct twice"),
    ],
)
def test_settings_at_odds_are_refused(configure, settings, message):
    with pytest.raises(ConfigError, match=message):
        train(configure(*settings))
