"""Episodes, requests and SFT rows give exactly the tokens of the real chat templates that trl ships.

The reference is always the template itself, rendered by transformers from messages that are spelled here.
"""

import datetime
import functools
import importlib.util
import itertools
import json
import os
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from skyrl_gym.chat import Bodies, ChatRequest
from skyrl_gym.envs import EnvSpec
from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.error import DataError
from skyrl_gym.rollout import ChatFormat, Sample, Transcript, run_episode
from skyrl_gym.tags import after_thinking
from skyrl_gym.tools import ToolCall, parse_tool_calls
from skyrl_train.dataset.conversations import Conversations
from skyrl_train.methods.examples import to_example

pytestmark = pytest.mark.integrations

TRL = importlib.util.find_spec("trl")
FOLDER = Path(TRL.origin).parent / "chat_templates" if TRL else Path("trl is not installed")
# Those named `_training` are trl's own edits, which no model ships.
SOURCES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja")) if "_training" not in path.stem}
NAMES = sorted({source: name for name, source in reversed(SOURCES.items())}.values())

EOS = "<eos>"  # as in a base model, it ends a turn only where the template asks for `eos_token`
SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?(?:assistant|think|tool_call)>|</s>"
)
# The token that a model ends a reply with, and a call if that differs. The first pattern that fits counts.
ENDS = {
    "cohere2": ("<|END_RESPONSE|>",),
    "cohere": ("<|END_OF_TURN_TOKEN|>",),
    "deepseek": ("<｜end▁of▁sentence｜>",),
    "gemma4_v[26]$": ("<turn|>",),
    "gemma4|diffusion_gemma": ("<turn|>", "<|tool_response>"),
    "gemma": ("<end_of_turn>",),
    "glm": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "idefics|smolvlm": ("<end_of_utterance>",),
    "inkling": ("<|content_model_end_sampling|>",),
    "laguna": ("</assistant>",),
    "llama": ("<|eot_id|>",),
    "llava": ("</s>",),
    "mistral": (EOS,),
    "muse": ("<|eot|>",),
    "phi3|phi4_mini": ("<|end|>",),
    "": ("<|im_end|>",),
}
UNKNOWN_CALLS = re.compile("inkling|lfm2_(2_5|v2)|muse|olmo3_instruct")  # none is of a family whose calls we read

ARGUMENTS = {"count": 2, "exact": True, "ids": [1, {"a": None}], "note": '7, {x: "é"}\nmore', "zip": "75001"}
TYPES = {"count": "integer", "exact": "boolean", "ids": "array", "note": "string", "zip": "string"}
PROPERTIES = {name: {"type": kind, "description": "A value."} for name, kind in TYPES.items()}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["count"]}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Looks up.", "parameters": SCHEMA}}]
QUESTION, MORE = {"role": "user", "content": "Which?"}, {"role": "user", "content": "And then?"}
ANSWER = {"role": "assistant", "content": "Blue."}
RESULT = {"role": "tool", "name": "look_up", "content": "It is blue"}
THOUGHT = "Let me see."


def make_tokenizer(name):
    vocabulary = {token: id for id, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(sorted({*SPECIAL.findall(SOURCES[name])}))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token=EOS, chat_template=SOURCES[name])


tokenizer_of = functools.cache(make_tokenizer)


def own(name, messages, *, header=True, tools=TOOLS, **variables):
    """The template's own rendering."""
    if re.match("idefics|llava|smolvlm$", name):
        messages = [{**one, "content": [{"type": "text", "text": one["content"]}]} for one in messages]
    tokenizer = tokenizer_of(name)
    return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=header, tokenize=False, **variables)


def own_or_empty(name, messages):
    try:
        return own(name, messages)
    except Exception:
        return ""


def ends_of(name):
    ends = next(ends for pattern, ends in ENDS.items() if re.match(pattern, name))
    return ends[0], ends[-1]


def call_for(name, arguments=ARGUMENTS):
    """The call, spelled as this template's makers spell it."""
    old_deepseek = re.match("deepseek(v3|_r1)", name)
    function = {
        "name": "look_up",
        "arguments": json.dumps(arguments, ensure_ascii=False) if old_deepseek else arguments,
    }
    calls = [{"type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def sample(ids):
    return Sample(ids, [-1.0] * len(ids), [0] * len(ids), "stop")


class Scripted:
    def __init__(self, tokenizer, *replies):
        self.tokenizer, self.replies, self.seen = tokenizer, replies, []

    async def sample(self, prompt_ids, params):
        """Stops at the first stop token, as an engine does, and without one runs on."""
        ids = self.tokenizer.encode(self.replies[len(self.seen)] + " and so on", add_special_tokens=False)
        ids = ids[: next((at + 1 for at, token in enumerate(ids) if token in params.stop_token_ids), None)]
        self.seen.append(list(prompt_ids))
        return sample(ids)


class Desk(BaseTextEnv):
    """Answers the first reply with a tool's result, and the second with another question."""

    def __init__(self, env_config, extras):
        super().__init__()
        self.actions = []

    def init(self, prompt):
        return prompt, {"tools": TOOLS}

    def step(self, action):
        self.actions.append(action)
        return {
            "observations": [RESULT if len(self.actions) == 1 else MORE],
            "reward": 0,
            "done": len(self.actions) > 2,
        }

    def get_metrics(self):
        return {"actions": self.actions}


async def play(chat, *replies):
    sampler = Scripted(chat.tokenizer, *replies)
    trajectory = await run_episode(EnvSpec("desk", Desk), [QUESTION], sampler=sampler, chat=chat)
    assert trajectory.failure is None
    assert [chat.decode(turn.reply.ids) for turn in trajectory.turns] == list(replies)
    return [chat.decode(ids) for ids in sampler.seen], trajectory.metrics["actions"]


def test_trl_ships_the_templates():
    assert len(NAMES) > 100


@pytest.mark.parametrize("name", NAMES)
async def test_a_call_and_the_next_turns_are_the_templates_own_tokens(name, caplog):
    tokenizer, (end, call_end) = tokenizer_of(name), ends_of(name)
    appending, retokenizing = (ChatFormat(tokenizer, retokenize_chat_history=flag) for flag in (False, True))
    start, call, result = Transcript(appending, [QUESTION], TOOLS).messages, call_for(name), RESULT
    assert "look_up" in own(name, start) and "Which?" in own(name, start)
    if "75001" not in own_or_empty(name, [*start, call]):  # the template knows no calls
        # Some of DeepSeek's show a call only if its content is None, which transformers never passes on.
        unseen = "message['content'] is none %}{%- set ns.is_tool" in SOURCES[name]
        assert "tool_calls" not in SOURCES[name] or unseen or name == "mistral_v2"  # it gathers calls, and writes none
        call = {
            "role": "assistant",
            "content": f"<tool_call>{json.dumps(call_for('')['tool_calls'][0]['function'])}</tool_call>",
        }
    if "It is blue" not in own_or_empty(name, [*start, call, result]):
        result = {"role": "user", "content": "<tool_response>It is blue</tool_response>"}
    first, second = own(name, start), own(name, [*start, call, result])
    third = own(name, [*start, call, result, ANSWER, MORE])

    # What a model draws is cut out of the template's own text.
    plain = own(name, [*start, ANSWER, MORE]).partition("Blue.")[0]
    opening = first if second.startswith(first) else os.path.commonprefix([plain, second])
    cut = second.index(call_end, second.rindex("75001"))
    drawn, after_call = second[len(opening) : cut], second[cut:]
    answer = "<|channel|>final<|message|>Blue." if name == "gptoss" else "Blue."
    answer += third.rpartition("Blue.")[2].partition(end)[0] if name != "gptoss" else ""
    replies = (drawn + call_end, answer + end, answer + end)

    seen, actions = await play(appending, *replies)
    assert seen[:2] == [first, first + drawn + after_call]
    assert seen[2] == seen[1] + answer.partition("Blue.")[0] + third[third.rindex("Blue.") :]
    # Where the prompt opens the thinking, a model closes it before it says anything.
    thinks = [
        one.rstrip().endswith("<think>") and "</think>" not in reply for one, reply in zip(seen, replies, strict=True)
    ]
    if any(thinks):
        assert not any(after_thinking(action) for action in itertools.compress(actions, thinks))
        _, actions = await play(appending, *("</think>" * due + one for due, one in zip(thinks, replies, strict=True)))
    if UNKNOWN_CALLS.match(name):
        assert not parse_tool_calls(actions[0], TOOLS) and "a format that parse_tool_calls does not know" in caplog.text
        return
    assert parse_tool_calls(actions[0], TOOLS) == [ToolCall("look_up", ARGUMENTS)] and not caplog.text
    assert after_thinking(actions[1]).strip() == "Blue."
    assert (await play(retokenizing, *replies))[0] == [first, second, third]


# A sample of each family: its template, its variables, and how it writes thinking after that template's prompt.
THINK = f"<think>\n{THOUGHT}\n</think>\n\n"
FAMILIES = {
    "qwen3": ({}, THINK),
    "qwen3_5_think": ({}, THINK.removeprefix("<think>\n")),
    "qwen3_8": ({}, THINK.removeprefix("<think>\n")),
    "llama3_1": ({}, None),
    "gptoss": ({}, f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"),
    "glm4moe": ({}, f"\n<think>{THOUGHT}</think>\n"),
    "glm5": ({}, f"{THOUGHT}</think>"),
    "deepseekv3": ({}, THINK.removeprefix("<think>\n")),
    "deepseekv4_1_flash": ({}, f"{THOUGHT}</think>"),
    "gemma4": ({"enable_thinking": True}, f"<|channel>thought\n{THOUGHT}\n<channel|>"),
    "mistral_medium_3_5": ({}, f"[THINK]{THOUGHT}[/THINK]"),
}


def learnt(name, write_rows, *messages, tools=None, **variables):
    """The context and the trained text of each reply, as `sft` reads them from a file."""
    chat = ChatFormat(tokenizer_of(name)).with_template_kwargs(variables)
    rows = Conversations([str(write_rows([{"messages": messages, "tools": tools}]))], {}, pairs=False)
    rows.fit(chat, None, 10_000)
    paths = to_example(rows.of(rows[0])[0], chat).paths
    return [(chat.decode(path.ids[: path.targets[0]]), chat.decode(path.ids[path.targets[0] :])) for path in paths]


@pytest.mark.parametrize("name", [*(name for name in FAMILIES if name != "llama3_1"), "deepseek_r1_distill", "qwen2_5"])
def test_sft_trains_the_thinking_however_it_is_spelled(name, write_rows):
    variables, thinking = FAMILIES.get(name) or FAMILIES["qwen3" if name == "qwen2_5" else "deepseekv3"]
    drawn = thinking + "<|channel|>final<|message|>" * (name == "gptoss") + "Blue."
    parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": "Blue."}]
    spellings = [{key: THOUGHT} for key in ("reasoning_content", "thinking", "reasoning")]
    for spelling in (*spellings, {"content": f"{THINK}Blue."}, {"content": parts}, {"content": drawn}):
        assert learnt(name, write_rows, QUESTION, ANSWER | spelling, **variables) == [
            (own(name, [QUESTION], tools=None, **variables), drawn + ends_of(name)[0])
        ]


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_served_call_comes_back_and_is_learnt_as_it_was_drawn(name, write_rows):
    (variables, thinking), (end, call_end) = FAMILIES[name], ends_of(name)
    chat = ChatFormat(tokenizer_of(name)).with_template_kwargs(variables)
    thought = {"thinking" if name == "gptoss" else "reasoning_content": THOUGHT} if thinking else {}
    start = Transcript(chat, [QUESTION], TOOLS).messages
    first, second = (own(name, [*start, *more], **variables) for more in ([], [call_for(name) | thought, RESULT]))
    drawn = second[: second.index(call_end, second.rindex("75001"))].removeprefix(first) + call_end
    if name == "deepseekv3":  # whose template drops the thinking
        drawn = thinking + drawn.rpartition("<｜Assistant｜>")[2]
    assert drawn.startswith((thinking or "").rstrip())

    request = ChatRequest.parse({"messages": [QUESTION], "tools": TOOLS})
    prompt, ids = request.transcript(chat).ids, chat.encode(drawn)
    [choice] = Bodies(request, chat, "m", [prompt]).whole([sample(ids)])["choices"]
    said, [call] = choice["message"], choice["message"]["tool_calls"]
    assert (chat.decode(prompt), said["content"], said.get("reasoning_content")) == (first, None, thinking and THOUGHT)
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("look_up", ARGUMENTS)
    result = {"role": "tool", "tool_call_id": call["id"], "content": [{"type": "text", "text": RESULT["content"]}]}
    again = ChatRequest.parse({"messages": [QUESTION, said, result], "tools": TOOLS})
    assert chat.decode(again.transcript(chat).ids) == second

    flat = {**said, "tool_calls": [{"name": "look_up", "arguments": ARGUMENTS}]}
    older = {**said, "tool_calls": [], "function_call": call["function"]}
    raw = {"role": "assistant", "content": drawn.removesuffix(call_end)}
    for spelling in (said, flat, older, raw):
        calling, answering = learnt(name, write_rows, QUESTION, spelling, result, ANSWER, tools=TOOLS, **variables)
        assert calling == (first, drawn)
        assert answering[0] == second and answering[1].endswith(f"Blue.{end}") and THOUGHT not in answering[1]


@pytest.mark.parametrize(("name", "closing"), [("deepseek_r1_distill", "\n</think>\n\n"), ("glm5", "</think>")])
def test_sft_closes_the_thinking_that_the_prompt_opened(name, closing, write_rows):
    [(_, reply)] = learnt(name, write_rows, QUESTION, ANSWER)
    assert reply == f"{closing}Blue.{ends_of(name)[0]}"


def test_sft_says_what_the_template_would_lose(write_rows, caplog):
    [(context, reply)] = learnt("qwen3", write_rows, QUESTION, ANSWER | {"thinking": THOUGHT}, enable_thinking=False)
    assert (context, reply) == (own("qwen3", [QUESTION], tools=None, enable_thinking=False), "Blue.<|im_end|>")
    assert "it is not trained" in caplog.text
    call = call_for("")
    for name, reply, problem in [
        ("gptoss", {**call, "tool_calls": call["tool_calls"] * 2}, "one tool call in a message"),
        ("llama3_1", {**call, "content": "I will look."}, "leaves out the 'content'"),
        ("gemma3", call, "leaves out 'tool_calls'"),
        ("qwen3", {**ANSWER, "content": [{"type": "tool_use", "name": "look_up"}]}, "tool_use"),
    ]:
        with pytest.raises(DataError, match=f"line 1: .*{problem}"):
            learnt(name, write_rows, QUESTION, reply, tools=TOOLS)


def test_a_row_that_only_its_thinking_makes_too_long_is_refused(write_rows):
    with pytest.raises(DataError, match="the row has 100.. tokens"):
        learnt(
            "deepseek_r1_distill", write_rows, QUESTION, {**ANSWER, "content": f"<think>{'m' * 10_000}</think>Blue."}
        )


@pytest.mark.parametrize("variables", [{}, {"builtin_tools": ["look_up"]}])
async def test_llamas_call_that_ends_a_message_has_one_end_token(variables):
    chat = ChatFormat(tokenizer_of("llama3_1")).with_template_kwargs(variables)
    arguments = {"note": "a, b", "zip": "75001"}
    first, second = (
        own("llama3_1", [QUESTION, *more], **variables) for more in ([], [call_for("", arguments), RESULT])
    )
    if not variables:  # the template then writes the other end token, though the model draws this one
        second = second.replace("}}<|eot_id|>", "}}<|eom_id|>")
    drawn = second.removeprefix(first).partition("<|start_header_id|>")[0]
    seen, actions = await play(chat, drawn, "Blue.<|eot_id|>", "Blue.<|eot_id|>")
    assert drawn.endswith("<|eom_id|>") and seen[1] == second
    assert parse_tool_calls(actions[0]) == [ToolCall("look_up", arguments)]


async def test_gpt_oss_calls_as_the_model_writes_it_and_not_only_as_its_template_does():
    call = '<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{"count": 1}<|call|>'
    replies = (FAMILIES["gptoss"][1] + call, *["<|channel|>final<|message|>Blue.<|return|>"] * 2)
    seen, actions = await play(ChatFormat(tokenizer_of("gptoss")), *replies)
    assert parse_tool_calls(actions[0]) == [ToolCall("look_up", {"count": 1})]
    assert seen[1] == seen[0] + replies[0] + own("gptoss", [QUESTION, call_for(""), RESULT]).rpartition("<|call|>")[2]


@pytest.mark.parametrize(
    "name", ["qwen3", "glm4moe", "gemma4", "deepseekv3_v5", "deepseekv4_1_flash", "mistral_medium_3_5"]
)
def test_two_calls_get_two_results(name):
    chat, call, end = ChatFormat(tokenizer_of(name)), call_for(name), ends_of(name)[1]
    calls = [call["tool_calls"][0] | {"id": "a"}, call["tool_calls"][0] | {"id": "b"}]
    calls[0]["function"] = {**calls[0]["function"], "name": "other"}
    results = [{**RESULT, "name": "other", "tool_call_id": "a"}, {**RESULT, "tool_call_id": "b"}]
    transcript = Transcript(chat, [QUESTION], TOOLS)
    whole = own(name, [*transcript.messages, {**call, "tool_calls": calls}, *results])
    drawn = whole[: whole.index(end, whole.rindex("75001"))].removeprefix(chat.decode(transcript.ids))
    assert parse_tool_calls(drawn, TOOLS)[1:] == [ToolCall("look_up", ARGUMENTS)]
    transcript.advance(chat.encode(drawn + end), [{key: one[key] for key in one.keys() - {"name"}} for one in results])
    assert chat.decode(transcript.ids) == whole


@pytest.mark.parametrize(("name", "written"), [("llama3_2", "03 Feb 2001"), ("gptoss", "2001-02-03")])
def test_a_template_is_told_the_given_date(name, written):
    chat = ChatFormat(tokenizer_of(name)).with_template_kwargs({}, datetime.date(2001, 2, 3))
    today = datetime.date.today().strftime("%d %b %Y" if name == "llama3_2" else "%Y-%m-%d")
    expected = own(name, [QUESTION], tools=None).replace(today, written)
    assert written in expected and chat.with_template_kwargs({"other": 1}).render([QUESTION]) == expected


async def test_a_response_template_reads_a_format_that_we_do_not_know(caplog):
    from trl.chat_template_utils import add_response_schema

    chat = ChatFormat(add_response_schema(make_tokenizer("lfm2_2_5")))
    call = "<|tool_call_start|>[look_up(count=2, zip='75001')]<|tool_call_end|><|im_end|>"
    seen, actions = await play(chat, call, "Blue.<|im_end|>", "Blue.<|im_end|>")
    arguments = {"count": 2, "zip": "75001"}
    assert parse_tool_calls(actions[0], TOOLS) == [ToolCall("look_up", arguments)] and actions[1] == "Blue."
    assert (
        seen[1] == own("lfm2_2_5", [QUESTION, call_for("", arguments), RESULT]) and "does not know" not in caplog.text
    )
    bodies, ids = Bodies(ChatRequest.parse({"messages": [QUESTION], "tools": TOOLS}), chat, "m", [[0]]), chat.encode(
        call
    )
    assert not bodies.chunk(0, sample(ids[:-1]), False)["choices"][0]["delta"]["content"]
    [served] = bodies.chunk(0, sample(ids[-1:]), True)["choices"][0]["delta"]["tool_calls"]
    assert json.loads(served["function"]["arguments"]) == arguments
