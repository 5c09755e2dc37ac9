"""With stale samples, every loss is corrected exactly once."""

import pytest
import tiny
import torch

from skyrl_gym.rollout import Context, Sample, Trajectory, Turn
from skyrl_train import load_config
from skyrl_train.error import TrainingError
from skyrl_train.methods.examples import to_scored_episode
from skyrl_train.methods.logprob_check import LogprobGapCheck
from skyrl_train.methods.policy_update import PolicyUpdate, correction_of
from skyrl_train.setup.context import open_context
from skyrl_train.setup.learners import build_plain

RATIOS = torch.tensor([[0.5, 1.5], [3.0, 1.0]])  # of policy to sampler, by episode and token
ADVANTAGES = torch.tensor([[0.5], [-0.5]])
CORRECTION = "trainer.algorithm.off_policy_correction"
LOSSES = ("regular", "dual_clip", "gspo", "cispo", "cross_entropy", "sapo")


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        *(([f"trainer.algorithm.policy_loss_type={loss}"], RATIOS.clamp(max=2)) for loss in LOSSES),
        *(([f"trainer.algorithm.policy_loss_type={loss}"], RATIOS) for loss in ("aipo", "importance_sampling")),
        (["trainer.algorithm={policy_loss_type: kl_cov, kl_cov: {ppo_kl_coef: 0}}"], RATIOS.clamp(max=2)),
        (["trainer.algorithm.policy_loss_type=clip_cov"], RATIOS.clamp(max=2)),
        (["trainer.update_epochs_per_batch=2"], RATIOS.clamp(max=2)),
        ([f"{CORRECTION}.when_stale=false"], torch.ones(2, 2)),
        ([f"{CORRECTION}.when_stale=false", "generator={backend: vllm, quantization: fp8}"], RATIOS.clamp(max=2)),
        ([f"{CORRECTION}.tis_ratio_type=sequence"], RATIOS.prod(1, keepdim=True)),
        ([f"{CORRECTION}.token_mask_is_threshold_high=2"], (RATIOS < 2).float()),
    ],
)
def test_the_gradient_is_reinforce_with_one_weight_a_token(tiny_model, monkeypatch, settings, weights):
    given = [f"trainer.policy.model.path={tiny_model()}", "trainer.device=cpu", "trainer.max_staleness=1"]
    config = load_config([*given, "trainer.algorithm.grpo_norm_by_std=false", *settings])
    stock, replies = tiny.stock(tiny_model()), [[7, 8], [9, 10]]
    logprobs = torch.stack([tiny.stock_logprobs(stock, [5, *reply], [1, 2]) for reply in replies])
    (-weights * ADVANTAGES * logprobs).mean().backward()
    sampled = (logprobs.detach() - RATIOS.log()).tolist()
    turns = [Turn(Context([5]), Sample(replies[at], sampled[at], [0, 0], "stop"), 1 - at) for at in (0, 1)]
    group = [to_scored_episode(Trajectory([turn]), config, 0, 1) for turn in turns]

    learner, gradients = build_plain(open_context(config), "policy"), []
    monkeypatch.setattr(learner, "optim_step", lambda lr: gradients.append(learner.model.lm_head.weight.grad.clone()))
    metrics = PolicyUpdate(config, learner, None, None, LogprobGapCheck(config.trainer.logprob_gap, float32=True))(
        [group], 2, 2
    )
    torch.testing.assert_close(gradients[0], stock.lm_head.weight.grad, atol=1e-5, rtol=1e-4)
    assert metrics["staleness/weight_variance"] == pytest.approx(RATIOS.var(correction=0).item(), rel=1e-4)
    assert "policy/logprob_gap" not in metrics


def test_a_synchronous_run_in_fp8_is_corrected_and_its_alarm_allows_for_it(tiny_model, caplog):
    config = load_config([f"trainer.policy.model.path={tiny_model()}", "generator={backend: vllm, quantization: fp8}"])
    context = open_context(config)
    assert correction_of(config).tis_ratio_type == "token" and not context.exact
    alarm = LogprobGapCheck(config.trainer.logprob_gap, float32=context.exact, fp8=context.samples_in_fp8)
    alarm.check([torch.zeros(3)], [torch.full((3,), -0.15)])
    assert "differ" not in caplog.text
    with pytest.raises(TrainingError, match=r"logprob_gap.stop \(1\)"):
        alarm.check([torch.zeros(3)], [torch.full((3,), -1.5)])
