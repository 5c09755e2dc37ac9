"""An adapter as the model to start from, and exports that behave as the trained model wherever its base loaded."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import families
import peft
import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from skyrl_train import train
from skyrl_train.entrypoints.cli import app
from skyrl_train.error import ModelError
from skyrl_train.models.source import open_model

VARIETY = f"environment.env_class={Path(__file__).parents[1] / 'envs.py'}:Variety"
IDS = [1, *range(3, 20)]


def logprobs(model):
    return tiny.stock_logprobs(model, IDS, range(1, len(IDS)))


def export(*words):
    return CliRunner().invoke(app, ["export", *map(str, words)])


@pytest.mark.parametrize("model_type", ["mistral", "qwen3_5"])
def test_training_starts_from_an_adapter_and_its_base(configure, family_model, tmp_path, monkeypatch, model_type):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    base, settings = family_model(model_type), peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    whole = AutoModelForImageTextToText.from_pretrained(base) if model_type == "qwen3_5" else families.stock(base)
    (adapted := peft.get_peft_model(whole, settings)).save_pretrained(tmp_path / "adapter")
    assert (logprobs(adapted) - logprobs(families.stock(base))).abs().max() > 0.1

    keys = [f"trainer.policy.model.path={tmp_path / 'adapter'}", VARIETY, "trainer.policy.optimizer_config.lr=1e-9"]
    *_, line = train(configure(*keys, "trainer.algorithm.use_kl_loss=true", "trainer.max_training_steps=1")).metrics
    assert line["policy/ref_kl"] < 1e-8  # the reference has the adapter too
    torch.testing.assert_close(logprobs(families.stock(tmp_path / "run/export")), logprobs(adapted), rtol=0, atol=1e-4)


def test_a_model_without_its_tokenizer_says_so(tmp_path):
    tiny.config("qwen3").save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"cannot load the tokenizer.*needs its tokenizer\.json"):
        open_model(str(tmp_path))


def test_an_adapter_without_its_base_says_so(tmp_path):
    peft.LoraConfig(base_model_name_or_path=str(tmp_path / "gone")).save_pretrained(tmp_path)
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(ModelError, match="the base of the adapter .*gone' is not a folder"):
        open_model(str(tmp_path))


def test_a_multimodal_model_comes_out_with_its_towers_and_its_names(configure, family_model, tmp_path):
    base = family_model("qwen3_5")
    train(configure(f"trainer.policy.model.path={base}", VARIETY, "trainer.max_training_steps=1"))
    before, after = (load_file(f"{each}/model.safetensors") for each in (base, tmp_path / "run/export"))
    assert before.keys() == after.keys() and any(".visual." in name for name in before)
    assert all(before[name].equal(after[name]) == (".visual." in name) for name in before)


def test_an_export_in_bfloat16_keeps_an_older_config_and_the_runs_template(configure, tmp_path):
    base = Path(tiny.save(tmp_path / "base"))
    config = json.loads((base / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in ("rope_parameters", "dtype")}
    (base / "config.json").write_text(json.dumps(config | {"rope_theta": 5e5, "torch_dtype": "float32"}))
    (tmp_path / "own.jinja").write_text(template := "." + tiny.CHATML)
    train(configure(f"trainer.policy.model.path={base}", f"generator.chat_template={tmp_path / 'own.jinja'}"))
    assert export(tmp_path / "run", tmp_path / "out", "--dtype", "bfloat16").exit_code == 0

    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written == config | {"rope_theta": 5e5, "torch_dtype": "bfloat16"}
    whole = load_file(tmp_path / "run/export/model.safetensors")
    halved = {name: each.bfloat16() for name, each in whole.items()}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), halved, rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id in (tiny.EOS, [tiny.EOS])


class Hub(BaseHTTPRequestHandler):
    """The routes of the hub that an upload of small files takes."""

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}/me/model"
        self.server.bodies[self.path.rsplit("/", 1)[0] if "/main" in self.path else self.path] = body
        answer = {"url": url, "commitUrl": f"{url}/commit/0", "commitOid": hashlib.sha1(body).hexdigest()}
        if "preupload" in self.path:
            files = json.loads(body)["files"]
            answer = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(data := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *unused):
        pass


@pytest.mark.parametrize("status", [200, 403])
def test_a_push_sends_the_model_with_its_card(configure, tmp_path, monkeypatch, status):
    train(configure("trainer.max_training_steps=1"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.bodies, hub.status = {}, status
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "for-the-test")
        done = export(tmp_path / "run", tmp_path / "out", "--push", "me/model")
        hub.shutdown()
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.library_name == "transformers" and "- Steps: 1" in card.text and str(tmp_path) not in card.content
    if status == 403:
        assert done.exit_code == 1 and "HF_TOKEN" in done.output and "is whole in" in " ".join(done.output.split())
        return
    assert done.exit_code == 0, done.output
    created = json.loads(hub.bodies["/api/repos/create"])
    assert created.get("private") or created["visibility"] == "private"
    sent = [json.loads(line)["value"].get("path") for line in hub.bodies["/api/models/me/model/commit"].splitlines()]
    assert set(sent) - {None} == {file.name for file in (tmp_path / "out").iterdir()}
