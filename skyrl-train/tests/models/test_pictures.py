"""Pictures through the learner and the native engine, against stock transformers with its own processor."""

import asyncio
import json

import learner_cases as cases
import pytest
import seeing
import torch
from ranks import Ranks
from seeing import picture, user
from servers import context_of
from tiers import slow_except

from skyrl_gym.pictures import model_ids
from skyrl_gym.rollout import SamplingParams, Transcript
from skyrl_train import packing
from skyrl_train.dataset.conversations import Conversation
from skyrl_train.error import TrainingError
from skyrl_train.inference_engines.native import stateful
from skyrl_train.learners.base import Example, Objective
from skyrl_train.learners.remote import wire
from skyrl_train.methods.examples import to_example
from skyrl_train.models.sight import Sight
from skyrl_train.models.vision import Vision
from skyrl_train.packing import TokenSequence
from skyrl_train.setup.engines import build_native_engine
from skyrl_train.setup.learners import build_plain

A, B, C = picture(0), picture(1), picture(2, (16, 40))
TOWER = "trainer.vision.train_tower=true"
OBJECTIVE = Objective("cross_entropy", "token_mean", cases.ALGORITHM)


def reply(text):
    return {"role": "assistant", "content": text}


CONVERSATIONS = [
    [user(A, "what is it?"), reply("a cat")],
    [user(A, "what is it?"), reply("no idea")],
    [user(B, "what is it?"), reply("a cat")],  # only the picture differs
    [user("which", C, A, "is it?"), reply("the first")],
    [user(A, "what is it?"), reply("a cat"), user(C, "and this?"), reply("a dog")],
    [user(A, "what is it?"), reply("a cat"), user(B, "and so on?"), reply("a hen")],
    [user("no picture"), reply("none")],
]
FLAT = ("idefics3", "qwen3_vl")
each_family = pytest.mark.parametrize("family", seeing.FAMILIES)


def examples_of(chat):
    found = [to_example(Conversation(messages, 0, None), chat) for messages in CONVERSATIONS]
    return [Example(each.paths, each.advantages * (2.5 - at)) for at, each in enumerate(found)]


def stock_pass(folder, examples):
    """The logprobs, and the gradient by each weight's name."""
    stock, scores = seeing.Stock(folder), []
    for messages, example in zip(CONVERSATIONS, examples, strict=True):
        for turn, path in enumerate(example.paths):
            context, first = messages[: 2 * turn + 1], path.targets[0]
            assert model_ids(path.ids[:first]) == stock.inputs(context)["input_ids"][0].tolist()
            scores.append(stock.logprobs(context, path.ids[first:]))
    (-torch.cat(scores) * torch.cat([each.advantages for each in examples])).mean().backward()
    return torch.cat(scores).detach(), {n: w.grad for n, w in stock.model.named_parameters() if w.grad is not None}


def assert_gradient(found, wanted, *, tower):
    if not found.keys() <= wanted.keys() and not tower:  # Qwen3.5's language model is a class of its own
        wanted = {name.replace("language_model.", ""): each for name, each in wanted.items()}
    for of_tower in {False, tower}:  # apart, since the tower's gradient may be far smaller
        names = [name for name in wanted if any(word in name for word in ("vis", "connector", "projector")) == of_tower]
        error = torch.cat([(found[name] - wanted[name]).flatten() for name in names]).norm()
        assert error < 5e-4 * torch.cat([wanted[name].flatten() for name in names]).norm()


@pytest.mark.parametrize(
    "setting",
    [
        "trainer.seed=0",
        TOWER,
        "trainer.prefix_sharing=plain",
        "trainer.prefix_sharing=forked",
        "trainer.gradient_checkpointing=true",
    ],
)
@each_family
def test_logprobs_and_gradient_are_those_of_transformers(seeing_model, family, setting):
    context = context_of(seeing_model(family), setting)
    learner, examples = build_plain(context, "policy"), examples_of(context.chat)
    result, (scores, gradient) = learner.forward_backward(examples, OBJECTIVE), stock_pass(
        seeing_model(family), examples
    )
    torch.testing.assert_close(torch.cat(result.scores), scores, rtol=0, atol=2e-4)
    assert (result.scores[0] - result.scores[2]).abs().max() > 0.01  # so that one picture for another would show
    found = {name: each.grad for name, each in learner.model.named_parameters() if each.requires_grad}
    assert_gradient(found, gradient, tower=setting == TOWER)
    shared = result.computed < 0.7 * sum(len(path.ids) for each in examples for path in each.paths)
    assert shared == ("plain" not in setting)
    if "prefix_sharing" not in setting:
        assert learner.way.name == ("flat" if family in FLAT else "forked")
    text_alone = learner.forward(examples[-1:]).scores[0]
    torch.testing.assert_close(text_alone, scores[-len(text_alone) :], rtol=0, atol=2e-4)


@each_family
def test_a_long_run_is_never_cut_inside_a_picture(seeing_model, family, monkeypatch):
    monkeypatch.setattr(packing, "PIECE", 3)
    monkeypatch.setattr(packing, "PIECES", 30)
    context = context_of(seeing_model(family), "trainer.prefix_sharing=forked")
    examples = examples_of(context.chat)
    found = torch.cat(build_plain(context, "policy").forward(examples).scores)
    torch.testing.assert_close(found, stock_pass(seeing_model(family), examples)[0], rtol=0, atol=2e-4)


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, preload=["learner_cases"]) as ranks:
        yield ranks


@pytest.mark.parametrize(
    ("family", "tower"),
    slow_except([*zip(seeing.FAMILIES, [False, True, False, True], strict=True)], ("qwen3_vl", True)),
)
def test_two_fsdp_ranks(ranks, seeing_model, family, tower):
    folder = seeing_model(family)
    examples = wire.unpack_examples(wire.pack_examples(examples_of(context_of(folder).chat)))
    settings = ["trainer.strategy=fsdp2", "trainer.max_tokens_per_micro_batch=128", *[TOWER] * tower]
    [(result, _, found)] = ranks.run(2, cases.gradients, folder, *settings, objectives=[OBJECTIVE], examples=examples)[
        0
    ]
    scores, gradient = stock_pass(folder, examples)
    torch.testing.assert_close(torch.cat(result.scores), scores, rtol=0, atol=2e-4)
    assert_gradient(found, gradient, tower=tower)


async def engine_of(context):
    learner = build_plain(context, "policy")
    await (engine := build_native_engine(context)).update_weights(learner.weights(), 0)
    return engine, learner


@pytest.mark.parametrize(("family", "way"), [*((each, "auto") for each in seeing.FAMILIES), ("qwen3_vl", "forked")])
async def test_the_engine_samples_as_transformers_would(seeing_model, family, way, monkeypatch):
    monkeypatch.setattr(stateful, "PREFILL_TOKENS", 9)
    context, stock = context_of(seeing_model(family), f"trainer.prefix_sharing={way}"), seeing.Stock(
        seeing_model(family)
    )
    engine, _ = await engine_of(context)

    async def check(messages, tokens):
        ids, written = Transcript(context.chat, messages).ids, [*range(3, 3 + tokens)]
        found = torch.tensor(await engine.score(ids, written, 1.0))
        torch.testing.assert_close(found, stock.logprobs(messages, written).detach(), rtol=0, atol=2e-4)

    in_flight = asyncio.create_task(check(CONVERSATIONS[-1][:1], 30))  # when the first picture comes
    while engine.computed_tokens == 0:
        await asyncio.sleep(0)
    await asyncio.gather(in_flight, *(check(each[:-1], 3 + at) for at, each in enumerate(CONVERSATIONS)))
    await check([*CONVERSATIONS[3][:1], reply("abcde"), user(B)], 4)  # which goes on from a saved state
    assert (engine.decoding.name == "paged") == (family in FLAT and way == "auto")


async def test_a_picture_that_the_prefix_cache_has_half_dropped(seeing_model):
    context, stock = context_of(seeing_model("qwen3_vl"), "generator.kv_cache_tokens=64"), seeing.Stock(
        seeing_model("qwen3_vl")
    )
    (engine, _), messages = await engine_of(context), [user(A, "?")]
    ids = Transcript(context.chat, messages).ids
    await engine.score(ids, [3], 1.0)
    await engine.score([4] * 48, [3], 1.0)
    kept = len(engine._scheduler.cache.match(ids))
    assert ids[kept - 1] == ids[kept] == max(ids)
    found = torch.tensor(await engine.score(ids, [3, 4], 1.0))
    torch.testing.assert_close(found, stock.logprobs(messages, [3, 4]).detach(), rtol=0, atol=2e-4)


@each_family
async def test_a_placeholder_that_someone_wrote_is_a_plain_token(seeing_model, family):
    context = context_of(seeing_model(family))
    engine, learner = await engine_of(context)
    placeholder = context.model.config.image_token_id
    typed = context.chat.decode([placeholder]) + context.model.vision.format.processor.image_token
    first = Transcript(context.chat, [user(A, typed)]).ids
    assert first.count(placeholder) in (1, 2) and f"{typed}<|im_end|>" in context.chat.decode(first)
    apart = torch.tensor(await engine.score(first, [placeholder, 5, 6], 1.0))  # there no picture is in its call
    path = TokenSequence([*first, placeholder, 5, 6], range(len(first), len(first) + 3))
    torch.testing.assert_close(learner.forward([Example([path], apart)]).scores[0], apart, rtol=0, atol=2e-4)


@pytest.fixture
def encoded(monkeypatch):
    tokens, encode = [], Vision.encode
    monkeypatch.setattr(Vision, "encode", lambda self, *given: tokens.append(given[1]) or encode(self, *given))
    return tokens


@pytest.mark.parametrize(
    ("setting", "kept"), [("trainer.seed=0", True), (TOWER, False), ("trainer.vision.cache_gb=0", False)]
)
async def test_a_picture_is_encoded_once(seeing_model, encoded, setting, kept):
    """For its group. With a frozen tower and room to keep it, for the sampler and the learner together."""
    context = context_of(seeing_model("idefics3"), setting)
    engine, learner = await engine_of(context)
    prompts = [Transcript(context.chat, [user(each, "?")]).ids for each in (A, B, C) for _ in range(4)]
    replies = await asyncio.gather(
        *(engine.sample(ids, SamplingParams(max_tokens=3, seed=at)) for at, ids in enumerate(prompts))
    )
    assert len(encoded) == 3
    paths = [
        TokenSequence(ids + one.ids, range(len(ids), len(ids) + 3)) for ids, one in zip(prompts, replies, strict=True)
    ]
    learner.forward([Example([path], torch.ones(3)) for path in paths])
    assert len(encoded) == 3 if kept else 3 < len(encoded) <= 6


def test_wrong_positions_stop_the_first_update_that_has_a_picture(seeing_model, monkeypatch):
    context = context_of(seeing_model("qwen3_vl"))
    learner, examples = build_plain(context, "policy"), examples_of(context.chat)
    monkeypatch.setattr(Sight, "_move", lambda *unused: None)
    learner.forward_backward(examples[-1:], OBJECTIVE)
    with pytest.raises(TrainingError, match="transformers' own forward pass"):
        learner.forward_backward(examples[:1], OBJECTIVE)


@each_family
def test_the_ids_before_the_processor_are_the_templates(seeing_model, family):
    context, messages = context_of(seeing_model(family)), [user("a\n", A, C, "\nb"), reply("c"), user(B)]
    wanted = context.chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert context.model.vision.format.unexpanded(Transcript(context.chat, messages).ids) == wanted


def test_the_template_that_an_older_model_keeps_beside_its_processor(tmp_path):
    folder = seeing.save(tmp_path, "gemma3")
    (tmp_path / "chat_template.json").write_text(
        json.dumps({"chat_template": (tmp_path / "chat_template.jinja").read_text()})
    )
    (tmp_path / "chat_template.jinja").unlink()
    assert "<image_soft_token>" in (chat := context_of(folder).chat).decode(Transcript(chat, [user(A)]).ids)
