import json

import pytest
import safetensors.numpy
import tiny
import transformers
from serving import tx
from tx import loaders
from tx.error import TxError
from tx.run.train import train
from tx.settings import TrainSettings


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def losses(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def settings_for(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    data = write_rows(tmp_path / "rows.jsonl", [{"text": f"{at} and {at} make {2 * at}"} for at in range(10)])
    shared = dict(model=str(llama), dataset=str(data), batch_size=4, epochs=2, learning_rate=1e-2, lora_rank=4)
    return lambda name, **more: TrainSettings(**shared | more, output_dir=tmp_path / name)


def test_the_command_trains_with_a_loader_of_ones_own(llama, tmp_path):
    (tmp_path / "own.py").write_text("def load(tokenizer, row):\n    return row['ids'], [1] * len(row['ids'])\n")
    (tokens,) = tiny.sequences(20)
    write_rows(tmp_path / "rows.jsonl", [{"ids": tokens}] * 4 + [{"ids": [999]}])
    flags = ["--dataset", "rows.jsonl", "--split", "train[:4]", "--loader", "own.load", "--batch-size", 1]
    done = tx("train", "--model", llama, *flags, "--learning-rate", 0.01, "--output-dir", "out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = losses(tmp_path / "out")
    assert found[0] == pytest.approx(-tiny.next_logprobs(tiny.stock(llama), tokens).mean().item(), rel=1e-5)
    assert -tiny.next_logprobs(tiny.stock(llama, tmp_path / "out"), tokens).mean() < found[-1] < found[0] - 1


def test_a_resumed_run_is_the_unbroken_one_and_none_is_overwritten(settings_for, tmp_path):
    train(settings_for("whole"))
    train(settings_for("broken", max_training_steps=2))
    with pytest.raises(TxError, match="holds a run"):
        train(settings_for("broken"))
    with pytest.raises(TxError, match="its rank is 4"):
        train(settings_for("broken", load_checkpoint_path=tmp_path / "broken", lora_rank=8))
    train(settings_for("broken", load_checkpoint_path=tmp_path / "broken"))
    with pytest.raises(TxError, match="step 6 already"):
        train(settings_for("broken", load_checkpoint_path=tmp_path / "broken"))
    with pytest.raises(TxError, match="other examples"):
        train(settings_for("broken", load_checkpoint_path=tmp_path / "broken", seed=1))
    train(settings_for("second", load_checkpoint_path=tmp_path / "broken", seed=1))
    assert len(losses(tmp_path / "second")) == 6 and losses(tmp_path / "second")[0] < losses(tmp_path / "whole")[0] - 1
    states = [safetensors.numpy.load_file(tmp_path / name / "state.safetensors") for name in ("whole", "broken")]
    tiny.assert_close(*states, 0)
    train(settings_for("split", tp_size=2))
    assert len(losses(tmp_path / "whole")) == 6 and losses(tmp_path / "broken") == losses(tmp_path / "whole")
    assert losses(tmp_path / "split") == pytest.approx(losses(tmp_path / "whole"), rel=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loader": "tx.loaders.chat"}, "row 1: .*`messages`; its columns are text"),
        ({"loader": "tx.loaders.nothing"}, "cannot find the loader"),
        ({"dataset": "absent.jsonl"}, "no file absent.jsonl"),
        ({"split": "test"}, "split 'test'"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(change, message, settings_for, tmp_path):
    with pytest.raises(TxError, match=message):
        train(settings_for("out", **change))
    assert not (tmp_path / "out").exists()


def test_blank_lines_of_a_text_file_are_not_examples(settings_for, tmp_path):
    (tmp_path / "lines.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\n   \r\ntwo\r\n")
    train(settings_for("out", dataset=str(tmp_path / "lines.txt"), epochs=1))
    assert json.loads((tmp_path / "out" / "metrics.jsonl").read_text())["tokens"] == 6


def test_the_chat_loader_trains_on_the_assistants_turns_alone(llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    turns = [("system", "Be brief"), ("user", "Hi"), ("assistant", "Héllo"), ("user", "Bye"), ("assistant", "So long")]
    messages = [{"role": role, "content": content} for role, content in turns]
    tokens, weights = loaders.chat(tokenizer, {"messages": messages})
    assert tokens == tokenizer.apply_chat_template(messages, return_dict=False)
    trained = [token for token, weight in zip(tokens, weights, strict=True) if weight]
    assert tokenizer.decode(trained) == "Héllo<|im_end|>So long<|im_end|>"
