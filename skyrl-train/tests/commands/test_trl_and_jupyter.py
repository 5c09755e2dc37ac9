"""The Python API beside TRL's own trainer, and in a real Jupyter kernel."""

import html
import json
import sys

import pytest
import tiny

from skyrl_gym.rollout import Sample
from skyrl_train import evaluate
from skyrl_train.inference_engines.native.engine import NativeEngine

pytestmark = pytest.mark.integrations

CASES = [  # a reply, whether it ends its turn, and the solution
    (r"<think>a third</think>\boxed{\frac{1}{3}}", True, r"\frac{1}{3}"),
    (r"<think>or is it or is it</think>\boxed{2}", True, r"\frac{1}{3}"),
    (r"<think>\boxed{7} again and again and again and", False, "7"),
    (r"<unk>\boxed{7}", True, ""),
]


def test_trls_reward_functions_give_what_they_give_in_trl(tmp_path, monkeypatch):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer, rewards

    monkeypatch.chdir(tmp_path)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list("<>/\\{}"))
    model = tiny.save(tmp_path / "model", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)
    replies = [tokenizer.encode(text) + [tiny.EOS] * ends for text, ends, _ in CASES]
    rows = Dataset.from_list(
        [{"prompt": [{"role": "user", "content": str(at)}], "solution": case[2]} for at, case in enumerate(CASES)]
    )
    functions = [rewards.accuracy_reward, rewards.reasoning_accuracy_reward, rewards.think_format_reward]
    functions += [rewards.get_cosine_scaled_reward(60), rewards.get_repetition_penalty_reward()]
    functions += [rewards.get_soft_overlong_punishment(45, 10)]
    assert len(functions) == len([name for name in dir(rewards) if name.endswith(("_reward", "_punishment"))])
    weights = [1.0, 0.5, 0.2, 0.3, 2.0, 0.1]

    def scripted(prompts, trainer):
        ids = [replies[int(prompt[0]["content"])] for prompt in prompts]
        return {"prompt_ids": [[1]] * len(ids), "completion_ids": ids, "logprobs": [[0.0] * len(each) for each in ids]}

    sizes = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 8, "shuffle_dataset": False}
    arguments = GRPOConfig(
        **sizes, reward_weights=weights, use_cpu=True, bf16=False, save_strategy="no", logging_steps=1
    )
    trainer = GRPOTrainer(model, functions, arguments, rows, rollout_func=scripted)
    trainer.train()
    theirs = {name: list(values)[::2] for name, values in trainer._logs["rewards"].items()}

    async def sample(self, prompt_ids, params):
        ids = replies[int(tokenizer.decode(prompt_ids).split("\n")[1][0])]
        return Sample(ids, [0.0] * len(ids), [0] * len(ids), "stop" if ids[-1] == tiny.EOS else "length")

    monkeypatch.setattr(NativeEngine, "sample", sample)
    result = evaluate(model=model, dataset=rows, reward_funcs=functions, reward_weights=weights)
    [dump] = result.folder.glob("dumped_evals/*/Chat.jsonl")
    ours, logged = [json.loads(line)["reward_parts"] for line in dump.read_text().splitlines()], result.metrics[0]
    for name, values in theirs.items():
        assert [parts.get(name, float("nan")) for parts in ours] == pytest.approx(values, nan_ok=True)
        assert logged[f"eval/all/reward/{name}"] == pytest.approx(trainer.state.log_history[0][f"rewards/{name}/mean"])
    assert len(theirs) == 6 and all(len(set(values)) > 1 for values in theirs.values())
    assert logged["eval/all/avg_score"] == pytest.approx(trainer.state.log_history[0]["reward"])


FIRST_CELL = """
import time
from math_verify import parse
from skyrl_train import train

pauses = [3]

def share_of_a(completions, trainer_state, **kwargs):
    assert parse("1")  # it sets a signal, which only the main thread may
    if trainer_state.global_step in pauses:
        print("pausing", flush=True)
        time.sleep(600)
    return [text.count("a") / 4 for text in completions]

def run(**trainer):
    trainer |= {"max_training_steps": 6, "train_batch_size": 2, "policy": {"optimizer_config": {"lr": 1e-2}}}
    generator = {"sampling_params": {"max_generate_length": 4}, "kv_cache_tokens": 4096}
    rows = [{"prompt": f"say {index}"} for index in range(6)]
    return train({"trainer": trainer, "generator": generator}, model=MODEL, dataset=rows, reward_funcs=[share_of_a])
"""


def test_a_run_in_a_jupyter_kernel_is_interrupted_and_resumes(tiny_model, tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    spec = tmp_path / "kernels/ours/kernel.json"
    spec.parent.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": argv, "display_name": "ours", "language": "python"}))
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager, client = start_new_kernel(kernel_name="ours", cwd=tmp_path, startup_timeout=120)

    def execute(cell):
        """The name of the cell's error, or else its value."""
        shown = {}

        def watch(message):
            if message["content"].get("text", "").startswith("pausing"):
                manager.interrupt_kernel()
            if message["msg_type"] == "execute_result":
                shown.update(message["content"]["data"])

        reply = client.execute_interactive(cell, output_hook=watch, timeout=300, stop_on_error=False)["content"]
        return reply.get("ename") or shown

    try:
        assert execute(f"MODEL = {tiny_model()!r}\n{FIRST_CELL}") == {}
        assert execute("run()") == "KeyboardInterrupt"
        [folder] = (tmp_path / "outputs").iterdir()
        assert [path.name for path in (folder / "checkpoints").iterdir()] == ["global_step_3"]
        before = (folder / "metrics.jsonl").read_text()
        shown = execute("pauses.clear()\nrun()")["text/html"]
        execute("run(output_dir='whole')")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert (folder / "metrics.jsonl").read_text().startswith(before) and "code_changed" not in shown
    assert (folder / "report.html").read_text() in html.unescape(shown) and "reward/share_of_a" in shown
    weights = [(run / "export/model.safetensors").read_bytes() for run in (folder, tmp_path / "whole")]
    assert weights[0] == weights[1]
