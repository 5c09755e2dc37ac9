import json

import pytest
import tiny
import torch
from conftest import ENVS

from skyrl_gym.error import DataError
from skyrl_gym.rollout import ChatFormat
from skyrl_train import dpo, load_config, sft, synthesize
from skyrl_train.dataset.conversations import Conversations
from skyrl_train.methods.examples import to_example


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(contents)]


def learnt(source, columns=None, pairs=False, template=tiny.CHATML):
    """For each conversation of the first row: the text of each reply that carries loss, and of its context."""
    tokenizer, rows = tiny.tokenizer(), Conversations([str(source)], columns or {}, pairs=pairs)
    tokenizer.chat_template = template
    examples = [to_example(conversation, ChatFormat(tokenizer)) for conversation in rows.of(rows[0])]
    return [
        [
            (tokenizer.decode(path.ids[: path.targets[0]]), tokenizer.decode([path.ids[at] for at in path.targets]))
            for path in example.paths
        ]
        for example in examples
    ]


def asked(*contents):
    return tiny.tokenizer().apply_chat_template(chat(*contents), add_generation_prompt=True, tokenize=False)


FIRST, SECOND, OTHER = (asked("q"), "a<|im_end|>"), (asked("q", "a", "r"), "b<|im_end|>"), (asked("q"), "z<|im_end|>")


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"messages": chat("q", "a", "r", "b", "unanswered")}, {}, [FIRST, SECOND]),
        ({"prompt": "q", "Messages": chat("q", "a")}, {}, [FIRST]),
        ({"prompt": "q", "completion": "a"}, {}, [FIRST]),
        ({"question": "q", "answer": "a"}, {}, [FIRST]),
        ({"prompt": chat("q", "a", "r"), "completion": "b"}, {}, [SECOND]),
        ({"prompt": chat("q"), "completion": chat("q", "a", "r", "b")[1:]}, {}, [FIRST, SECOND]),
        ({"in": "q", "out": "a"}, {"prompt": "in", "completion": "out"}, [FIRST]),
        ({"talk": chat("q", "a")}, {"messages": "talk"}, [FIRST]),
    ],
)
def test_only_the_assistants_tokens_carry_loss(write_rows, row, columns, expected):
    assert learnt(write_rows([row]), columns) == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "z"},
        {"prompt": chat("q"), "chosen": chat("q", "a")[1:], "rejected": chat("q", "z")[1:]},
        {"prompt": "q", "chosen": chat("q", "a"), "rejected": chat("q", "z"), "messages": chat("q", "a")},
        {"chosen": chat("q", "a"), "rejected": chat("q", "z")},
    ],
)
def test_the_forms_of_a_pair(write_rows, row):
    assert learnt(write_rows([row]), pairs=True) == [[FIRST], [OTHER]]


def test_tables(tmp_path):
    (tmp_path / "a.csv").write_text("\ufeffPrompt;Completion\r\nq;a\r\n")
    cell = json.dumps(chat("q", "a")).replace('"', '""')
    (tmp_path / "b.csv").write_text(f'messages,id\n"{cell}",1\n')
    assert learnt(tmp_path / "a.csv") == learnt(tmp_path / "b.csv") == [[FIRST]]


def test_a_template_that_drops_earlier_replies(write_rows):
    template = tiny.CHATML.replace(
        "{{ message.content }}", "{{ '.' if message.role == 'assistant' and not loop.last else message.content }}"
    )
    assert learnt(write_rows([{"messages": chat("q", "a", "r", "b")}]), template=template) == [
        [FIRST, (asked("q", ".", "r"), SECOND[1])]
    ]


@pytest.mark.parametrize(
    ("row", "pairs", "message"),
    [
        ({"messages": chat("q")}, False, "line 1: there is no assistant's message"),
        ({"prompt": "q"}, False, "line 1: there is no assistant's message"),
        ({"prompt": "q", "completion": " "}, False, "line 1: 'completion' must be text"),
        ({"prompt": "q", "chosen": "a"}, True, "needs the columns 'chosen' and 'rejected'"),
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, True, "line 1: .* are the same"),
        ({"chosen": "a", "rejected": "b"}, True, "line 1: .* must follow a 'prompt'"),
    ],
)
def test_a_bad_row_is_named(write_rows, row, pairs, message):
    with pytest.raises(DataError, match=message):
        learnt(write_rows([row]), pairs=pairs)


TOOLS = [{"type": "function", "function": {"name": "peek"}}]
CALL = {"role": "assistant", "content": None, "tool_calls": TOOLS}
WITH_TOOLS = "{% for tool in tools or () %}{{ tool.function.name }}?{% endfor %}" + tiny.CHATML.replace(
    "{{ message.content }}",
    "{{ message.content }}{% for call in message.tool_calls %}call {{ call.function.name }}{% endfor %}",
)


@pytest.mark.parametrize("suffix", ["", "think"])
def test_tool_calls_are_learnt_as_the_template_writes_them(write_rows, suffix):
    rows = write_rows([{"messages": [*chat("q"), CALL], "tools": TOOLS}])
    template = WITH_TOOLS.replace("assistant\n", f"assistant\n{suffix}")
    assert learnt(rows, template=template) == [[(f"peek?{asked('q')}{suffix}", "call peek<|im_end|>")]]


def test_a_template_without_tools_has_them_described_and_refuses_calls(write_rows):
    [[(context, reply)]] = learnt(write_rows([{"prompt": "q", "completion": "a", "tools": TOOLS}]))
    assert "peek" in context and reply == FIRST[1]
    rows = Conversations([str(write_rows([{"messages": [*chat("q"), CALL]}]))], {}, pairs=False)
    with pytest.raises(DataError, match="line 1: the chat template leaves out 'tool_calls'"):
        rows.fit(ChatFormat(tiny.tokenizer()), None, 500)


def test_synthesized_episodes_are_learnt_in_the_context_that_they_were_sampled_in(configure, tmp_path):
    (tmp_path / "tools.jinja").write_text(WITH_TOOLS)
    settings = [f"environment.env_class={ENVS}:Equipped", f"generator.chat_template={tmp_path / 'tools.jinja'}"]
    folder = synthesize(configure(*settings, "data.min_reward=0")).folder
    assert learnt(folder / "data.jsonl", template=WITH_TOOLS)[0][0][0] == f"peek?{asked('say 0')}"


@pytest.fixture
def settings(tiny_model, tmp_path):
    def settings(rows, *overrides):
        data = [f"data.train_data={rows}", f"data.val_data={rows}", f"trainer.output_dir={tmp_path / 'run'}"]
        model = [
            f"trainer.policy.model.path={tiny_model()}",
            "trainer.policy.optimizer_config.lr=1e-2",
            "trainer.device=cpu",
        ]
        return load_config([*data, *model, "trainer.train_batch_size=2", *overrides])

    return settings


def test_sft_starts_at_transformers_loss_learns_and_resumes(settings, write_rows, tiny_model, tmp_path):
    answers = {"x": "one", "y": "two", "z": "three"}
    rows = write_rows([{"prompt": question, "completion": answer} for question, answer in answers.items()])
    whole = sft(settings(rows, "trainer.epochs=30"))

    model, tokenizer, losses = tiny.stock(tiny_model()), tiny.tokenizer(), []
    for question, answer in answers.items():
        prompt, reply = tokenizer.encode(asked(question)), [*tokenizer.encode(answer), tiny.EOS]
        losses += [
            model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss.item()
        ] * len(reply)
    assert whole.metrics[0]["eval/all/loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert whole.metrics[-1]["eval/all/loss"] < losses[0] / 10

    for length in ("trainer.max_training_steps=7", "trainer.epochs=30"):
        resumed = sft(settings(rows, length, f"trainer.output_dir={tmp_path / 'resumed'}"))
    assert len({(run.folder / "export/model.safetensors").read_bytes() for run in (whole, resumed)}) == 1


@pytest.mark.parametrize("rank", [0, 4])
def test_dpo_learns_the_preference(settings, write_rows, rank):
    rows = write_rows([{"prompt": prompt, "chosen": "yes", "rejected": "no"} for prompt in "xy"])
    lines = dpo(settings(rows, "trainer.epochs=15", f"trainer.policy.model.lora.rank={rank}")).metrics
    assert lines[0]["eval/all/loss"] == pytest.approx(0.693147) == lines[1]["policy/loss"]
    assert lines[-1]["eval/all/loss"] < 0.45 and lines[-1]["eval/all/accuracy"] == lines[-1]["dpo/accuracy"] == 1
    # The policy and the reference each run one tree, in which a pair has its prompt once.
    stem = len(tiny.tokenizer().encode("<|im_start|>user\n"))
    assert lines[1]["tokens/computed"] == 2 * (stem + 2 * (len(tiny.tokenizer().encode(asked("x"))) - stem + 3 + 2))
