"""Whole runs of each algorithm."""

import logging
from statistics import fmean

import pytest
import tiny
import torch
from conftest import ENVS
from tiers import slow_except

from skyrl_gym import register
from skyrl_gym.envs import deregister
from skyrl_train import train
from skyrl_train.config.presets import PRESETS

LORA = ["trainer.policy.model.lora.rank=8", "trainer.policy.optimizer_config.lr=3e-2"]


def weights(result):
    return (result.folder / "export" / "model.safetensors").read_bytes()


def assert_learns(result, by=0.3):
    rewards = [line["reward/avg_raw_reward"] for line in result.metrics if "reward/avg_raw_reward" in line]
    assert fmean(rewards[-5:]) > fmean(rewards[:3]) + by, rewards


@pytest.mark.parametrize("preset", slow_except(sorted(PRESETS.keys() - {"dapo"}), "grpo", "gspo", "ppo"))
def test_every_preset_raises_the_reward(configure, preset):
    steps = [
        "trainer.max_training_steps=25",
        "trainer.policy_mini_batch_size=1",
        "trainer.policy.optimizer_config.lr=5e-3",
    ]
    assert_learns(train(configure(f"trainer.algorithm.preset={preset}", *steps, "data.val_data=[]")))


def test_dapo_raises_the_reward(configure):
    replies = [
        "generator.sampling_params.stop=[a, b, c, d, e, f, g, h]",
        "generator.sampling_params.max_generate_length=10",
    ]
    result = train(
        configure(
            "trainer.algorithm.preset=dapo",
            f"environment.env_class={ENVS}:Brief",
            *replies,
            "trainer.max_training_steps=15",
        )
    )
    assert_learns(result)
    first = result.metrics[1]
    assert first["rollout/dropped_groups"] > 0 and first["rollout/cut_off"] > 0


def test_lora_raises_the_reward_with_a_free_reference(configure):
    result = train(configure(*LORA, "trainer.algorithm.use_kl_loss=true", "trainer.max_training_steps=40"))
    assert_learns(result, by=0.2)
    assert result.metrics[1]["policy/ref_kl"] < 1e-8 and result.metrics[-1]["policy/ref_kl"] > 0.1
    assert max(line["policy/logprob_gap"] for line in result.metrics[1:]) < 1e-5


def test_the_critic_learns_the_policys_value(configure):
    critic = ["trainer.algorithm.preset=ppo", "trainer.critic.optimizer_config.lr=3e-3"]
    lines = train(configure(*critic, "trainer.max_training_steps=40")).metrics
    assert lines[1]["critic/value"] == 0 and lines[-1]["reward/avg_raw_reward"] > 0.8
    assert lines[-1]["critic/value"] == pytest.approx(lines[-1]["reward/avg_raw_reward"], abs=0.15)


@pytest.mark.parametrize("place", ["use_kl_loss", "use_kl_in_reward"])
def test_a_strong_kl_holds_the_policy_near_the_reference(configure, tmp_path, place):
    def final_kl(coefficient):
        settings = f"trainer.algorithm={{{place}: true, kl_loss_coef: {coefficient}, kl_estimator_type: k1}}"
        run = configure(settings, "trainer.max_training_steps=15", f"trainer.output_dir={tmp_path / str(coefficient)}")
        return train(run).metrics[-1]["policy/ref_kl"]

    assert final_kl(5) < final_kl(0.001) / 4


def test_a_run_with_every_kind_of_state_resumes_to_the_same_weights(configure, tmp_path):
    settings = [
        *LORA,
        "trainer.algorithm={preset: ppo, use_kl_in_reward: true, kl_loss_coef: 0.1, policy_loss_type: clip_cov}",
        "trainer.algorithm.kl_ctrl={type: adaptive, horizon: 16}",
        "trainer.algorithm.dynamic_sampling.type=filter",
        "trainer.critic={model: {lora: {rank: 2}}, optimizer_config: {lr: 0.01}}",
        "trainer.policy.optimizer_config.scheduler=cosine",
        *("trainer.max_training_steps=4", "trainer.ckpt_interval=2"),
    ]
    whole = train(configure(*settings))
    branch = ["trainer.resume_mode=from_path", f"trainer.resume_path={whole.folder}/checkpoints/global_step_2"]
    resumed = train(configure(*settings, *branch, f"trainer.output_dir={tmp_path / 'resumed'}"))
    assert weights(resumed) == weights(whole)
    assert resumed.metrics[-1]["policy/kl_coef"] == whole.metrics[-1]["policy/kl_coef"] != 0.1
    assert whole.metrics[-1]["policy/lr"] < whole.metrics[1]["policy/lr"] / 2


def test_dynamic_sampling_replaces_uniform_groups_and_passes_no_row_over(configure, caplog):
    settings = [f"environment.env_class={ENVS}:Constant", "trainer.algorithm.dynamic_sampling.type=filter"]
    lines = train(configure(*settings, "trainer.max_training_steps=null", "data.val_data=[]")).metrics
    assert sum(line["episodes/Constant/count"] for line in lines) == 6 * 8
    assert sum(line["rollout/dropped_groups"] for line in lines) == 3 and len(lines) == 2


def test_dynamic_sampling_gives_up_after_its_rounds(configure, caplog):
    settings = [
        "trainer.algorithm.dynamic_sampling={type: filter, max_sample_batches: 3}",
        "generator.sampling_params.top_p=1e-6",
    ]
    with caplog.at_level(logging.WARNING):
        assert train(configure(*settings)).metrics[-1]["rollout/dropped_groups"] == 6
    assert "no episode to train on" in caplog.text


def test_several_environments_have_metrics_of_their_own(configure, write_rows):
    rows = write_rows([{"prompt": "say", "row": 1, "env_class": "chatty"}, {"prompt": "say", "row": 5}])
    register("chatty", f"{ENVS}:Chatty")
    try:
        line = train(configure(f"data.train_data={rows}", f"data.val_data={rows}")).metrics[-1]
    finally:
        deregister("chatty")
    assert (line["episodes/chatty/turns"], line["episodes/Letter/turns"]) == (24, 8)
    assert (line["environment/chatty/row"], line["environment/Letter/row"]) == (1, 5)
    assert line["eval/all/avg_score"] == pytest.approx(
        (line["eval/chatty/avg_score"] + line["eval/Letter/avg_score"]) / 2
    )


def test_step_wise_training_computes_and_learns_the_same(configure, tmp_path):
    runs = [
        train(
            configure(
                f"environment.env_class={ENVS}:Chatty",
                f"generator.step_wise_trajectories={on}",
                f"trainer.output_dir={tmp_path / on}",
            )
        )
        for on in ("false", "true")
    ]
    assert runs[0].metrics[1]["tokens/computed"] == runs[1].metrics[1]["tokens/computed"]
    torch.testing.assert_close(*(tiny.stock(run.folder / "export").state_dict() for run in runs), rtol=0, atol=1e-4)


def test_a_template_that_drops_earlier_replies_still_trains_each_turn_on_its_true_context(configure, tmp_path):
    forgetful = tiny.CHATML.replace(
        "{{ message.content }}", "{{ '.' if message.role == 'assistant' else message.content }}"
    )
    (tmp_path / "forgetful.jinja").write_text(forgetful)
    settings = [f"generator.chat_template={tmp_path / 'forgetful.jinja'}", "generator.retokenize_chat_history=true"]
    result = train(configure(f"environment.env_class={ENVS}:Chatty", *settings))
    assert max(line["policy/logprob_gap_max"] for line in result.metrics[1:]) < 1e-5
    assert result.metrics[1]["tokens/computed"] < 2 * 100 + result.metrics[1]["tokens/sampled"]  # one stem for all
    assert (result.folder / "export" / "chat_template.jinja").read_text() == forgetful


def test_an_episode_ends_at_the_context_limits(configure, tmp_path):
    for limit, trained in (("max_input_length=30", True), ("max_sequence_length=26", False)):
        run = configure(
            f"environment.env_class={ENVS}:Chatty", f"generator.{limit}", f"trainer.output_dir={tmp_path / limit}"
        )
        line = train(run).metrics[1]
        assert line["episodes/Chatty/turns"] == line["episodes/Chatty/context_overflows"] == 16
        assert (line["tokens/computed"] > 0) == trained
