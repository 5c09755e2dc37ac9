"""Pictures through the commands: rows as people have them, runs of each kind, and what a run leaves behind."""

import base64
import io
import json
import shutil
from pathlib import Path

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import seeing
import torch
from conftest import ENVS
from safetensors.torch import load_file
from seeing import picture, user
from servers import PATIENCE, context_of, native_server
from tiers import slow_except

from skyrl_gym.error import DataError
from skyrl_gym.pictures import picture_spans, read_picture
from skyrl_gym.rollout import SamplingParams, Transcript
from skyrl_train import dpo, evaluate, load_config, sft, train
from skyrl_train.dataset.prompts import Prompts
from skyrl_train.entrypoints.export import export_checkpoint
from skyrl_train.error import ConfigError
from skyrl_train.models.vision import Vision
from skyrl_train.setup.engines import connect

TOWER = "trainer.vision.train_tower=true"


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def slides(configure, seeing_model, write_rows, tmp_path):
    """The config of a run with a picture in each prompt, and another in each observation."""
    for at in range(4):
        picture(at, (16, 16)).save(tmp_path / f"{at}.png")
    rows = write_rows([{"prompt": "say", "image": f"{at}.png", "row": at} for at in range(4)])
    settings = [f"environment.env_class={ENVS}:Slides", f"environment.skyrl_gym.Slides.folder={tmp_path}"]
    settings += [f"data.train_data={rows}", f"data.val_data={rows}", "generator.n_samples_per_prompt=3"]
    settings += ["trainer.max_training_steps=2", "trainer.eval_before_train=false"]
    return lambda family, *more: configure(f"trainer.policy.model.path={seeing_model(family)}", *settings, *more)


def changed(before, after):
    first, second = (load_file(Path(each, "model.safetensors")) for each in (before, after))
    assert first.keys() == second.keys()
    return {"vis" in name for name in first if not first[name].equal(second[name])}


@pytest.mark.parametrize("family", slow_except(seeing.FAMILIES, "idefics3"))
def test_lora_over_two_turns_then_a_resume_and_an_export(slides, seeing_model, tmp_path, family, monkeypatch):
    encoded, encode = [], Vision.encode
    monkeypatch.setattr(Vision, "encode", lambda self, *given: encoded.append(given[1]) or encode(self, *given))
    settings = ["trainer.policy.model.lora.rank=2", "trainer.algorithm.use_kl_loss=true"]
    train(slides(family, *settings, "trainer.max_training_steps=1"))
    assert len(encoded) == len(set(encoded)) > 4  # for the sampler, the learner and the reference together
    last = train(slides(family, *settings)).metrics[-1]
    assert last["step"] == 2 and last["policy/ref_kl"] > 1e-7 and last["policy/logprob_gap_max"] < 5e-4
    assert last["episodes/Slides/scored"] == 6 and last["eval/Slides/failed"] == 0
    assert changed(seeing_model(family), tmp_path / "run/export") == {False}
    assert seeing.Stock(tmp_path / "run/export").logprobs([user(picture(0), "say")], [3, 4]).isfinite().all()

    messages = pq.read_table(tmp_path / "run/episodes").to_pylist()[0]["messages"]
    assert [message["content"] for message in messages[:3:2]] == ["[picture]say", "[picture]more"]
    assert read_picture(json.loads(messages[2]["extra"])["pictures"][0]).size == (16, 24)
    assert "base64" not in (tmp_path / "run/samples.jsonl").read_text()


@pytest.mark.parametrize("family", slow_except(["qwen3_5", "idefics3"], "idefics3"))
def test_a_trained_tower_is_synced_resumed_and_exported(slides, seeing_model, tmp_path, family):
    settings = [TOWER, "trainer.algorithm={preset: ppo, use_kl_loss: true}"]
    train(slides(family, *settings, "trainer.max_training_steps=1"))
    last = train(slides(family, *settings)).metrics[-1]
    assert last["policy/ref_kl"] > 1e-6 and last["policy/logprob_gap_max"] < 5e-4
    export_checkpoint(tmp_path / "run", tmp_path / "again", adapter=False, base_model=None)
    assert changed(seeing_model(family), tmp_path / "again") == {False, True}
    assert not changed(tmp_path / "run/export", tmp_path / "again")
    scored = evaluate(
        slides(family, f"trainer.eval_checkpoints={tmp_path / 'run'}", f"trainer.output_dir={tmp_path / 'e'}")
    )
    assert scored.metrics[-1]["eval/all/avg_score"] == last["eval/all/avg_score"]


@pytest.mark.parametrize("setting", [TOWER, "trainer.max_staleness=1"])
def test_through_the_inference_server(slides, seeing_model, setting):
    server = native_server(seeing_model("gemma3"), *[TOWER] * (setting == TOWER))
    try:
        lines = train(slides("gemma3", f"generator.remote_inference_engine_urls=[{server.url}]", setting)).metrics
    finally:
        server.close()
    assert all(line["policy/logprob_gap"] < 5e-4 and line["episodes/Slides/scored"] == 6 for line in lines)


def test_a_teacher_sees_the_pictures(slides, seeing_model, tmp_path):
    teacher = shutil.copytree(seeing_model("qwen3_vl"), tmp_path / "teacher")
    lines = train(
        slides(
            "qwen3_vl",
            f"trainer.teacher.model={teacher}",
            "trainer.algorithm.opd={exact_kl: true, use_task_reward: true}",
        )
    ).metrics
    assert abs(lines[0]["opd/reverse_kl"]) < 1e-5 < lines[1]["opd/reverse_kl"]


def test_the_chat_route_takes_data_urls_and_reads_no_file(seeing_model, tmp_path):
    server, stock = native_server(seeing_model("qwen3_5")), seeing.Stock(seeing_model("qwen3_5"))

    def ask(url):
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        body = {"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True}
        return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=PATIENCE)

    try:
        answer = ask(read_picture(picture(0)).url).json()
        picture(0).save(tmp_path / "private.png")
        refused = [*map(ask, (str(tmp_path / "private.png"), f"{server.url}/a.png", "data:image/png;base64,AAAA"))]
    finally:
        server.close()
    best = stock.model(**stock.inputs([user(picture(0))])).logits[0, -1].log_softmax(-1).max().item()
    assert answer["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(best, abs=2e-4)
    assert [each.status_code for each in refused] == [400] * 3 and "fetch_urls" in refused[1].text


async def test_a_prompts_pictures_may_be_larger_than_a_chat_request(seeing_model):
    server, context = native_server(seeing_model("gemma3")), context_of(seeing_model("gemma3"))
    try:
        ids = Transcript(context.chat, [user(picture(0, (2100, 2100)))]).ids
        assert len(next(picture_spans(ids))[1].picture.url) > 2**24
        assert len((await connect(context, [server.url], None).sample(ids, SamplingParams(max_tokens=2))).ids) == 2
    finally:
        server.close()


def test_an_endpoint_is_sent_the_pictures(seeing_model, write_rows, tmp_path, monkeypatch, caplog):
    encoded, encode = [], Vision.encode
    monkeypatch.setattr(Vision, "encode", lambda self, *given: encoded.append(given[1]) or encode(self, *given))
    picture(0).save(tmp_path / "a.png")
    prompts = ["say", [{"role": "user", "content": [{"type": "image"}]}]]
    rows = write_rows([{"prompt": each, "image": "a.png", "row": 0} for each in prompts])
    server = native_server(seeing_model("gemma3"))
    settings = [f"generator={{backend: openai, endpoint: {{url: '{server.url}/v1'}}}}", f"data.val_data={rows}"]
    settings += [f"trainer.policy.model.path={seeing_model('gemma3')}", f"trainer.output_dir={tmp_path / 'run'}"]
    settings += [f"environment.env_class={ENVS}:Letter", "generator.eval_sampling_params.max_generate_length=2"]
    try:
        assert evaluate(load_config(settings)).metrics[-1]["eval/all/failed"] == 0
    finally:
        server.close()
    assert [each.picture for each in encoded] == [read_picture(tmp_path / "a.png")]
    assert "line 1 has a picture, which is left out" in caplog.text


def test_sft_and_dpo_learn_what_only_the_picture_tells(seeing_model, tmp_path):
    names = {"a": picture(0, (16, 16)), "b": picture(1, (16, 16))}
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "name?"}]}]
    rows = {
        sft: [{"messages": [*question, {"role": "assistant", "content": n}], "images": [names[n]]} for n in names],
        dpo: [{"prompt": "name?", "chosen": n, "rejected": other, "image": names[n]} for n, other in ("ab", "ba")],
    }
    for run, dataset in rows.items():
        settings = [f"trainer.output_dir={tmp_path / run.__name__}", "trainer.policy.optimizer_config.lr=3e-3"]
        config = load_config([*settings, "trainer={device: cpu, train_batch_size: 2, max_training_steps: 20}"])
        run(config, model=seeing_model("qwen3_vl"), dataset=dataset)
        stock = seeing.Stock(tmp_path / run.__name__ / "export")
        scores = torch.tensor(
            [[stock.logprobs([user(one, "name?")], [n]).item() for n in (3, 4)] for one in names.values()]
        )
        assert (scores.diagonal().sum() - scores.flip(1).diagonal().sum()) > 2


def test_pillow_rows_resume_and_reach_a_reward_function(seeing_model, tmp_path):
    def run(steps):
        def sized(prompts, completions, image, **unused):
            assert prompts[0] == "say" and image[0].size == (16, 16)
            return [float(len(set(each))) for each in completions]

        settings = [f"trainer={{output_dir: {tmp_path}/run, device: cpu, max_training_steps: {steps}}}"]
        settings += ["generator={n_samples_per_prompt: 2, sampling_params: {max_generate_length: 3}}"]
        rows = [{"prompt": "say", "image": picture(at, (16, 16))} for at in range(2)]
        return train(load_config(settings), model=seeing_model("gemma3"), dataset=rows, reward_funcs=[sized]).metrics

    first = run(1)
    assert run(2)[:1] == first and first[0]["reward/sized"] > 0


def fitted(folder, source, *settings):
    context = context_of(folder, f"environment.env_class={ENVS}:Letter", *settings)
    (prompts := Prompts.read([str(source)], context.config)).fit(context.chat, None, 500)
    return [Transcript(context.chat, row.prompt).ids for row in prompts], context.chat


def test_every_way_to_write_a_row_gives_the_same_tokens(seeing_model, write_rows, tmp_path):
    (tmp_path / "a.png").write_bytes(data := png(picture(0)))
    url, text = f"data:image/png;base64,{base64.b64encode(data).decode()}", {"type": "text", "text": "say"}
    parts = [{"type": "image", key: "a.png"} for key in ("image", "path", "url")]
    parts += [
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "input_image", "image_url": url},
    ]
    rows = [{"prompt": [{"role": "user", "content": [part, text]}]} for part in parts]
    rows += [{"prompt": "say", "image": url}, {"prompt": "<image>say", "images": [str(tmp_path / "a.png")]}]
    stored = {"prompt": [{"role": "user", "content": [{"type": "image"}, text]}], "image": {"bytes": data, "path": "x"}}
    pq.write_table(pa.Table.from_pylist([stored]), tmp_path / "rows.parquet")
    found = [
        ids for file in (write_rows(rows), tmp_path / "rows.parquet") for ids in fitted(seeing_model("gemma3"), file)[0]
    ]
    assert len(found) == 8 and all(ids == found[0] for ids in found) and len([*picture_spans(found[0])]) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "absent.png"}, "absent.png.*No such file"),
        ({"image": "cut.png"}, "truncated"),
        ({"image": "http://127.0.0.1:9/a.png"}, "fetch_urls"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}] * 2}], "image": "a.png"}, "places for 2"),
    ],
)
def test_a_bad_picture_is_refused_with_its_row(seeing_model, write_rows, tmp_path, row, message):
    (tmp_path / "a.png").write_bytes(data := png(picture(0)))
    (tmp_path / "cut.png").write_bytes(data[:200])
    with pytest.raises(DataError, match=f"rows.jsonl, line 2: .*{message}"):
        fitted(seeing_model("gemma3"), write_rows([{"prompt": "say", "image": "a.png"}, {"prompt": "say"} | row]))


def test_a_column_that_is_no_picture_or_a_model_that_takes_none(seeing_model, tiny_model, write_rows, caplog):
    [ids], _ = fitted(seeing_model("gemma3"), write_rows([{"prompt": "say", "image": "python:3.12-slim"}]))
    assert not [*picture_spans(ids)]
    [ids], chat = fitted(tiny_model(), write_rows([{"prompt": "say", "image": "a.png"}]))
    assert "user\nsay<" in chat.decode(ids) and "the model takes none" in caplog.text
    with pytest.raises(DataError, match="line 1: a message has a picture"):
        fitted(tiny_model(), write_rows([{"prompt": [user("a") | {"content": [{"type": "image", "path": "a.png"}]}]}]))
    with pytest.raises(ConfigError, match="trainer.vision would have no effect"):
        context_of(tiny_model(), TOWER)
    with pytest.raises(ConfigError, match="lora.rank must be 0"):
        context_of(seeing_model("gemma3"), TOWER, "trainer.policy.model.lora.rank=2")
