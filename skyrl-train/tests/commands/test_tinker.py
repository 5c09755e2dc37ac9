"""`trainer.strategy=tinker`, on a real skyrl-tx."""

import functools
import re
import socket

import pytest
import safetensors.torch
import torch
import transformers
from tx_server import serving

from skyrl_train import dpo, evaluate, sft, train
from skyrl_train.error import CheckpointError, ConfigError

TINKER = [
    "trainer={strategy: tinker, device: auto}",
    "generator.kv_cache_tokens=null",
    "trainer.policy.model.lora.rank=8",
]


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", "tml-test")
    monkeypatch.setenv("TINKER_TELEMETRY", "0")


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with serving(tiny_model(), tmp_path_factory.mktemp("tx")) as setting:
        yield setting


@pytest.fixture
def remote(configure, server):
    return functools.partial(configure, *TINKER, server)


@pytest.mark.integrations
def test_a_model_learns_and_its_export_scores_the_same_here(remote, configure, tmp_path):
    run = train(remote("trainer.max_training_steps=30", "trainer.algorithm={preset: gspo, use_kl_loss: true}"))
    steps = run.metrics[1:]
    assert sum(line["reward/avg_raw_reward"] for line in steps[-3:]) / 3 > steps[0]["reward/avg_raw_reward"] + 0.2
    assert max(line["policy/logprob_gap"] for line in steps) < 1e-4
    assert (
        steps[0]["policy/ref_kl"] < 1e-6 < steps[-1]["policy/ref_kl"]
        and max(line["policy/grad_norm"] for line in steps) > 0
    )
    local = configure(f"trainer.policy.model.path={run.folder / 'export'}", f"trainer.output_dir={tmp_path / 'eval'}")
    assert evaluate(local).metrics[-1]["eval/all/avg_score"] == steps[-1]["eval/all/avg_score"]
    with pytest.raises(CheckpointError, match="on a Tinker server"):
        evaluate(configure(f"trainer.eval_checkpoints={run.folder}"))


@pytest.mark.integrations
def test_a_resumed_run_is_the_unbroken_one_and_stop_strings_hold(remote, tmp_path):
    stops = "generator.sampling_params={stop: [a, b, c, d, e], max_generate_length: 16}"
    whole = train(remote(stops, f"trainer.output_dir={tmp_path / 'whole'}"))
    train(remote(stops, "trainer.max_training_steps=1"))
    resumed = train(remote(stops))
    weights = [safetensors.torch.load_file(run.folder / "export" / "model.safetensors") for run in (whole, resumed)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    replies = re.findall(r'"role": "assistant", "content": "(.*?)"', (whole.folder / "samples.jsonl").read_text())
    assert any(re.search("[a-e]$", reply) for reply in replies)
    assert not any(re.search("[a-e].", re.sub(r"<\|\w+\|>|\\u....|\\.", "", reply)) for reply in replies)


@pytest.mark.integrations
@pytest.mark.parametrize("method", [sft, dpo])
def test_supervised_losses_are_those_of_the_local_learner(method, remote, configure, write_rows, tmp_path):
    rows = write_rows([{"prompt": "say", "completion": "abc", "chosen": "abc", "rejected": "xyz"}])
    data = (f"data.train_data={rows}", f"data.val_data={rows}")
    there, here = method(remote(*data)), method(configure(*data, f"trainer.output_dir={tmp_path / 'here'}"))
    assert there.metrics[1]["policy/loss"] == pytest.approx(here.metrics[1]["policy/loss"], rel=1e-4)
    assert there.metrics[-1]["eval/all/loss"] < 0.8 * there.metrics[0]["eval/all/loss"]
    model = transformers.AutoModelForCausalLM.from_pretrained(there.folder / "export")
    assert not any("lora" in name for name in model.state_dict())


@pytest.mark.integrations
def test_another_model_than_the_servers_is_refused(remote, tiny_model, tmp_path):
    with pytest.raises(ConfigError, match="does not have"):
        train(remote(f"trainer.policy.model.path={tiny_model('qwen3')}"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("trainer.policy.model.lora.rank=0", "only adapters"),
        ("trainer.policy.model.lora.alpha=8", "alpha of 32"),
        ("trainer.algorithm.preset=ppo", "no critic"),
        ("trainer.algorithm.use_entropy_loss=true", "no entropy"),
        ("generator.sampling_params.temperature=0.7", "temperature 1"),
        ("trainer.gradient_checkpointing=true", "no effect"),
        ("trainer.seed=0", "no Tinker server answers"),
    ],
)
def test_what_a_server_cannot_do_is_refused_at_the_start(setting, message, configure):
    with socket.socket() as deaf, pytest.raises(ConfigError, match=message):
        deaf.bind(("127.0.0.1", 0))
        train(configure(*TINKER, f"trainer.tinker.base_url=http://127.0.0.1:{deaf.getsockname()[1]}", setting))
