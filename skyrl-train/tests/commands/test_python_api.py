"""The commands as functions of rows, reward functions, environments, tools and callbacks."""

import asyncio
import functools
import json
import math
import os
import re
import signal
import sys
import time

import numpy as np
import pytest
import tiny
from conftest import ENVS
from envs import Letter, Twice

from skyrl_gym import registry
from skyrl_gym.envs import reward_env
from skyrl_gym.rollout import Sample
from skyrl_train import dpo, evaluate, load_config, sft, train
from skyrl_train.algorithms import LossTerms, register_policy_loss
from skyrl_train.config.trees import merge, nest
from skyrl_train.error import Error, TrainingError
from skyrl_train.inference_engines.native.engine import NativeEngine

ROWS = [{"prompt": f"say {index}", "row": index} for index in range(6)]
CHATS = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]


@pytest.fixture
def run(tiny_model, tmp_path, monkeypatch):
    """Calls a command with dotted keys and keywords, in a folder of its own."""
    monkeypatch.chdir(tmp_path)

    def run(command=train, keys=None, **keywords):
        config, small = {}, {"trainer.device": "cpu"}
        if command is not evaluate:
            small |= {"trainer.train_batch_size": 2, "trainer.max_training_steps": 2}
            small |= {"trainer.policy.optimizer_config.lr": 1e-2}
        if command in (train, evaluate):
            small |= {"generator.sampling_params.max_generate_length": 4, "generator.kv_cache_tokens": 4096}
        small |= {"generator.n_samples_per_prompt": 4} if command is train else {}
        for key, value in (small | (keys or {})).items():
            merge(config, nest(key.split("."), value))
        return command(config, **{"model": tiny_model(), "dataset": ROWS} | keywords)

    return run


def share_of_a(completions, **kwargs):
    return [text.count("a") / 4 for text in completions]


def dumped(result):
    files = sorted((result.folder / "dumped_evals").glob(f"global_step_{result.step}_evals/*.jsonl"))
    lines = [line for file in files if "aggregated" not in file.name for line in file.read_text().splitlines()]
    return [*map(json.loads, lines)]


def untimed(lines):
    return [{key: line[key] for key in line if not re.match("timing|perf|sync|run", key)} for line in lines]


def test_functions_train_as_the_same_reward_in_an_environment_does(run):
    keys, env = {"trainer.max_training_steps": 3}, reward_env(
        lambda reply: reply.replace("<|im_start|>", "").count("a") / 4
    )
    by_env, by_function = run(keys=keys, env=env), run(keys=keys, reward_funcs=share_of_a)
    assert by_env.folder != by_function.folder and not any(name.startswith("<") for name in registry)
    for key in ("reward/avg_raw_reward", "policy/grad_norm"):
        assert [line[key] for line in by_env.metrics] == [line[key] for line in by_function.metrics]
    assert any(line["policy/grad_norm"] for line in by_env.metrics)


def test_a_function_gets_a_batch_with_its_columns(run):
    calls = []

    def spy(log_metric, log_extra, **kwargs):
        calls.append(kwargs)
        log_metric("spied", kwargs["trainer_state"].global_step)
        log_extra("twice", [2 * row for row in kwargs["row"]])
        return np.ones(len(kwargs["prompts"]))

    rows = [{**CHATS[1], "rare": "yes"}, ROWS[2]]
    lines = run(keys={"data.system_prompt": "be kind"}, dataset=rows, reward_funcs=[spy]).metrics
    assert [(call["trainer_state"].global_step, call["trainer_state"].max_steps) for call in calls] == [(0, 2), (1, 2)]
    assert [(line["spied"], line["environment/twice"]) for line in lines] == [(0, 3), (1, 3)]
    call, system = calls[0], {"role": "system", "content": "be kind"}
    assert sorted(call["row"]) == [1] * 4 + [2] * 4
    for at, row in enumerate(call["row"]):
        text = "".join(tiny.TOKENS[token] for token in call["completion_ids"][at] if token > 2)
        expected = ([system, *CHATS[1]["prompt"]], [{"role": "assistant", "content": text}], "yes")
        found = (call["prompts"][at], call["completions"][at], call["rare"][at])
        assert found == (expected if row == 1 else ("say 2", text, None))


def test_values_are_weighted_and_none_leaves_a_function_out(run):
    class Odd:
        async def __call__(self, row, **kwargs):
            await asyncio.sleep(0)
            return [float(each) if each % 2 else None for each in row]

    def low(row, scale):
        return [scale if each < 2 else math.inf if each == 5 else math.nan for each in row]

    functions = [Odd(), functools.partial(low, scale=0.5)]
    result = run(evaluate, reward_funcs=functions, reward_weights=[0.1, 2])
    line, episodes = result.metrics[0], dumped(result)
    assert [each["score"] for each in episodes] == pytest.approx([1, 1.1, None, 0.3, None, None])
    assert [each["reward_parts"] for each in episodes[:2]] == [{"low": 0.5}, {"Odd": 1, "low": 0.5}]
    assert [each["success"] for each in episodes[:4]] == [False, False, False, True]
    assert (line["eval/all/reward/Odd"], line["eval/all/reward/low"], line["eval/all/failed"]) == (2, 0.5, 3)
    assert "gave None" in episodes[2]["failure"] and "low gave inf" in episodes[5]["failure"]
    assert result.model_path is None


def test_an_environments_parts_add_up_over_turns_beside_a_functions(run):
    class Parts(Twice):
        def step(self, action):
            parts = {"turns": 1, "even": None if self.extras["row"] % 2 else 0.25}
            return {**super().step(action), "reward": 1.0, "reward_parts": parts}

    def messages(completions, **kwargs):
        return [len(completion) for completion in completions]

    keys = {"trainer.train_batch_size": 6, "trainer.max_training_steps": 1}
    line = run(keys=keys, dataset=CHATS, eval_dataset=CHATS[:1], env=Parts, reward_funcs=messages).metrics[-1]
    for prefix in ("reward", "eval/all/reward"):
        assert [line[f"{prefix}/{name}"] for name in ("turns", "even", "messages")] == [2, 0.5, 3]
    assert line["reward/avg_raw_reward"] == 5


@pytest.mark.parametrize("fault", [lambda: 1 / 0, sys.exit, lambda: next(iter(()))])
def test_a_function_that_raises_loses_only_the_groups_that_make_it(run, fault):
    def picky(row, **kwargs):
        return [fault() if each == 3 else 1.0 for each in row]

    episodes = dumped(run(evaluate, reward_funcs=picky))
    assert [each["score"] for each in episodes] == [1, 1, 1, None, 1, 1] and "picky failed" in episodes[3]["failure"]


@pytest.mark.parametrize("stuck", [lambda: time.sleep(600), lambda: re.match("(a+)+b", "a" * 60), asyncio.Event().wait])
def test_a_function_that_never_returns_is_interrupted(run, stuck):
    with pytest.raises(TrainingError, match="lambda is over generator.env_timeout: it did not return within 0.3 s"):
        run(evaluate, {"generator.env_timeout": 0.3}, dataset=ROWS[:1], reward_funcs=lambda **kwargs: stuck())


def test_a_blocking_function_may_set_signals_and_run_a_loop_of_its_own(run):
    def scripted(prompts):
        signal.signal(signal.SIGUSR2, signal.getsignal(signal.SIGUSR2))
        return asyncio.run(asyncio.sleep(0, [1.0] * len(prompts)))

    line = run(keys={"trainer.max_staleness": 1}, reward_funcs=scripted).metrics[-1]
    assert (line["reward/scripted"], line["rollout/failed"]) == (1, 0)


def test_functions_named_in_a_config(arguments, tmp_path):
    (tmp_path / "rewards.py").write_text("def number(row, **kwargs):\n    return row\n")
    named = [f"environment.reward_funcs={tmp_path}/rewards.py:number", "environment.reward_weights=[2]"]
    line = evaluate(load_config([*arguments, "environment.env_class=null", *named])).metrics[0]
    assert (line["eval/all/reward/number"], line["eval/all/avg_score"]) == (2.5, 5)


HOSTED = """
import asyncio, ctypes, os, signal

def hosted(row, log_metric, **kwargs):
    log_metric("pid", os.getpid())
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    if 3 in row:
        ctypes.string_at(0)
    return asyncio.run(asyncio.sleep(0, row))

async def waits(row, **kwargs):
    return await asyncio.sleep(0, [10] * len(row))
"""


def test_a_named_function_runs_in_a_worker_and_its_crash_loses_one_group(run, tmp_path):
    (tmp_path / "hosted.py").write_text(HOSTED)
    result = run(evaluate, {"generator.env_workers": 1}, reward_funcs=["hosted.py:hosted", "hosted.py:waits"])
    episodes = dumped(result)
    assert [each["score"] for each in episodes] == [10, 11, 12, None, 14, 15] and "SIGSEGV" in episodes[3]["failure"]
    assert result.metrics[0]["eval/pid"] != os.getpid()


@pytest.mark.parametrize("env", [None, Letter])
def test_plain_functions_are_tools(run, tmp_path, monkeypatch, env):
    call = '<tool_call>{{"name": "divide", "arguments": {{"a": 6, "b": {}}}}}</tool_call>'.format
    tokenizer, replies, seen = tiny.tokenizer(), [call(0), call(3), "aa"], []
    tokenizer.add_tokens(replies[:2])
    tiny.save(tmp_path / "model", vocab_size=len(tokenizer), max_position_embeddings=1024)
    tokenizer.save_pretrained(tmp_path / "model")

    async def sample(self, prompt_ids, params):
        ids = [*tokenizer.encode(replies.pop(0)), tiny.EOS]
        return Sample(ids, [0.0] * len(ids), [0] * len(ids), "stop")

    async def divide(a: int, b: int) -> float:
        """Finds a quotient."""
        return a / b

    def spy(completions, **kwargs):
        seen.extend(*completions)
        return [1.0]

    monkeypatch.setattr(NativeEngine, "sample", sample)
    result = run(evaluate, model=tmp_path / "model", dataset=CHATS[:1], env=env, tools=[divide], reward_funcs=spy)
    [episode], name = dumped(result), "Letter" if env else "Chat"
    assert [each["content"] for each in seen] == ["", "Error: ZeroDivisionError: division by zero", "", "2.0", "aa"]
    assert seen[2]["tool_calls"][0]["function"] == {"name": "divide", "arguments": {"a": 6, "b": 3}}
    assert "Finds a quotient" in episode["messages"][0]["content"] and episode["score"] == (1.5 if env else 1)
    assert [result.metrics[0][f"episodes/{name}/tool_{key}"] for key in ("calls", "errors")] == [2, 1]


def test_a_callback_ends_the_run_cleanly_and_the_same_call_goes_on(run):
    keys, seen = {"trainer.max_training_steps": 4}, []
    call = functools.partial(run, eval_dataset=ROWS[:2], reward_funcs=share_of_a)
    stopped = call(keys=keys, callbacks=[seen.append, lambda line: 1, lambda line: np.float32(line["step"]) == 2])
    assert [line["step"] for line in seen] == [1, 2] and seen[0] == stopped.metrics[1]
    assert stopped.step == 2 and "eval/all/avg_score" in stopped.metrics[-1] and tiny.stock(stopped.model_path)
    assert "reward/share_of_a" in stopped._repr_html_() and "<svg" not in stopped._repr_html_()
    resumed, whole = call(keys=keys), call(keys=keys | {"trainer.output_dir": "whole"})
    assert resumed.folder == stopped.folder and untimed(resumed.metrics)[3:] == untimed(whole.metrics)[3:]
    assert call(keys=keys, dataset=ROWS[1:], callbacks=lambda line: True).folder != stopped.folder
    with pytest.raises(Error, match="give it again from Python"):
        train(load_config([f"@{stopped.folder}/config.toml"]))


def test_a_resumed_run_notices_that_a_function_has_changed(run, tmp_path, caplog):
    for steps in (1, 2):
        exec(f"def fixed(prompts):\n    return [{steps}] * len(prompts)", names := {"__name__": "__main__"})
        result = run(keys={"trainer.max_training_steps": steps}, reward_funcs=names["fixed"])
    assert [line.get("run/code_changed") for line in result.metrics] == [None, 1]


@pytest.mark.parametrize("command, columns", [(sft, {"completion": "a"}), (dpo, {"chosen": "a", "rejected": "b"})])
def test_supervised_rows_and_a_system_prompt(run, command, columns):
    rows = [row | columns for row in CHATS]
    written = [{**row, "prompt": [{"role": "system", "content": "be kind"}, *row["prompt"]]} for row in rows]
    keyed = run(command, {"data.system_prompt": "be kind"}, dataset=rows, eval_dataset=rows, callbacks=lambda _: True)
    plain = run(command, {"trainer.max_training_steps": 1}, dataset=written, eval_dataset=written)
    assert keyed.step == 1 and untimed(keyed.metrics) == untimed(plain.metrics)


def test_a_plug_in_loss_logs_its_metrics(run):
    @register_policy_loss("entropy_alone")
    def entropy_alone(inputs, config):
        return LossTerms(inputs.entropy, metrics={"doubled": 2 * inputs.entropy})

    lines = run(keys={"trainer.algorithm.policy_loss_type": "entropy_alone"}, env=Letter).metrics
    assert lines[0]["loss/doubled"] == pytest.approx(2 * lines[0]["policy/entropy"]) and lines[0]["policy/grad_norm"]


def solves_by_row(played):
    """Row 0 is always solved, row 1 never, and the others by half of each group."""

    def solves(row, trainer_state):
        played.extend((trainer_state.global_step + 1, each) for each in dict.fromkeys(row))
        return [{0: 1, 1: 0}.get(each, at % 2) for at, each in enumerate(row)]

    return solves


def test_prompts_always_or_never_solved_are_set_aside_for_a_while_across_a_resume(run):
    keys = {"trainer.set_aside_after": 2, "trainer.set_aside_epochs": 2, "trainer.train_batch_size": 3}
    for steps in (3, 6):
        result = run(
            keys=keys | {"trainer.max_training_steps": steps},
            dataset=ROWS[:3],
            reward_funcs=solves_by_row(played := []),
        )
    assert sorted(played) == [(4, 2), (5, 0), (5, 1), (5, 2), (6, 2)]
    assert [line["rollout/skipped_prompts"] for line in result.metrics] == [0, 0, 2, 2, 0, 2]


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_hook_chooses_prompts_across_a_resume_until_none_is_left(run, staleness, caplog):
    played, told = [], {}

    def even_rows_twice(row, history):
        told[row.extras["row"]] = history
        return row.extras["row"] % 2 == 0 and len(history.plays) < 2

    keys = {"trainer.max_training_steps": 50, "trainer.max_staleness": staleness, "trainer.train_batch_size": 3}
    call = functools.partial(run, keys=keys, reward_funcs=solves_by_row(played), choose_prompts=even_rows_twice)
    call(callbacks=lambda line: True)
    result = call()
    assert {row for _, row in played} == {0, 2, 4} and "no prompt is left" in caplog.text and result.model_path
    assert result.step == 2 or staleness and result.step <= 4  # what is in flight has no history yet
    assert [told[row].plays[0] for row in (0, 2)] == [(1, 0, 1, 1), (1, 0, 0.5, 0.5)] or staleness
    assert told[0].step == result.step + 1 and not told[1].plays


class OddParts(Letter):
    def step(self, action):
        return {**super().step(action), "reward_parts": {"a": "b"}}


@pytest.mark.parametrize(
    "keywords, complaint",
    [
        ({"reward_funcs": None}, "names no environment.*reward_funcs"),
        ({"reward_weights": [1, 2]}, "2 reward_weights for 1 reward_funcs"),
        ({"reward_weights": ["much"]}, "reward_weights"),
        ({"reward_funcs": lambda completions, solution: 0}, "takes 'solution', which is not a column"),
        ({"reward_funcs": "org/reward-model"}, "takes module:function"),
        ({"reward_funcs": lambda **kwargs: [1]}, "for each of 4 completions, not \\[1\\]"),
        ({"dataset": {"train": ROWS}}, "give one split"),
        ({"dataset": iter(ROWS)}, "not a list_iterator"),
        ({"dataset": []}, "dataset has no rows"),
        ({"dataset": [ROWS[0], 7]}, r"dataset\[1\] must be a dict"),
        ({"dataset": [ROWS[0], {"text": "a"}]}, r"dataset\[1\]: there is no column 'prompt'"),
        ({"model": object()}, "save_pretrained"),
        ({"env": Letter({}, {})}, "each episode makes its own"),
        ({"env": Letter, "dataset": "generated:smallest_number:train:4"}, "every row names its own"),
        ({"env": OddParts}, "reward_parts is {'a': 'b'}, not a dict of finite numbers"),
        ({"tools": [len], "reward_funcs": None}, "needs reward_funcs= or env="),
        ({"tools": [lambda: 0], "env": f"{ENVS}:Letter"}, "a function with a name"),
        ({"callbacks": [object()]}, "functions of a step's metrics"),
        ({"choose_prompts": lambda row, history: False}, "no prompt is left for step 1"),
        ({"choose_prompts": lambda row, history: None}, "must return True or False"),
        ({"choose_prompts": lambda row, history: row.extras["level"]}, r"failed on dataset\[\d\]: KeyError"),
        ({"keys": {"trainer.set_aside_after": 1, "trainer.epochs": 1}}, "would have no effect"),
    ],
)
def test_a_mistake_is_named(run, keywords, complaint):
    with pytest.raises(Error, match=complaint):
        run(**{"reward_funcs": share_of_a} | keywords)
