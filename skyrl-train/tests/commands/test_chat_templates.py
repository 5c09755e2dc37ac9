"""What a chat template is given, and where it ends a turn, in whole commands."""

import datetime
import json

import pytest
import tiny
from conftest import ENVS

from skyrl_gym.error import ConfigError
from skyrl_train import dpo, evaluate, load_config, sft, synthesize, train
from skyrl_train.inference_engines.native.engine import NativeEngine

TODAY = f"{datetime.date.today():%d.%m.%Y}"
KWARGS = "+generator.chat_template_kwargs={mood: calm}"


@pytest.fixture
def template(tmp_path):
    """The setting of a template that starts with the date and a variable that it cannot do without."""
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d.%m.%Y') }} {{ mood.lower() }}\n" + tiny.CHATML)
    return f"generator.chat_template={tmp_path / 'dated.jinja'}"


@pytest.fixture
def first_lines(monkeypatch):
    """Gives the distinct first lines of the prompts that were sampled from since it was last called."""
    seen, sample, tokenizer = set(), NativeEngine.sample, tiny.tokenizer()

    async def noting(self, prompt_ids, params):
        seen.add(tokenizer.decode(list(prompt_ids)).partition("\n")[0])
        return await sample(self, prompt_ids, params)

    monkeypatch.setattr(NativeEngine, "sample", noting)
    return lambda: [seen.pop() for _ in range(len(seen))]


def begun_on(path, date):
    stored = json.loads(path.read_text())
    assert stored.pop("date") == str(datetime.date.today())
    path.write_text(json.dumps(stored | ({"date": date} if date else {})))


def test_a_run_keeps_its_first_day_when_it_resumes_and_is_evaluated(configure, template, first_lines, tmp_path):
    folder = train(configure(template, KWARGS, "trainer.max_training_steps=1")).folder
    assert first_lines() == [f"{TODAY} calm"]
    begun_on(folder / "checkpoints/global_step_1/state.json", "2001-02-03")
    for steps in (2, 3):
        train(configure(template, KWARGS, f"trainer.max_training_steps={steps}"))
        assert first_lines() == ["03.02.2001 calm"]
    evaluate(configure(f"trainer.eval_checkpoints={folder}", f"trainer.output_dir={tmp_path / 'eval'}"))
    assert first_lines() == ["03.02.2001 calm"]


def test_a_checkpoint_without_a_date_resumes_and_a_given_date_wins(configure, template, first_lines):
    folder = train(configure(template, KWARGS, "trainer.max_training_steps=1")).folder
    begun_on(folder / "checkpoints/global_step_1/state.json", None)
    train(configure(template, KWARGS, "trainer.max_training_steps=2"))
    assert first_lines() == [f"{TODAY} calm"]
    train(configure(template, KWARGS, "generator.chat_template_date=2004-05-06"))
    assert first_lines() == ["06.05.2004 calm"]


def test_synthesis_keeps_its_first_day(configure, template, first_lines):
    path = synthesize(configure(template, KWARGS)).folder / "progress.json"
    assert first_lines() == [f"{TODAY} calm"]
    begun_on(path, "2001-02-03")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"step": 0, "rows": 0, "size": 0}))
    synthesize(configure(template, KWARGS))
    assert first_lines() == ["03.02.2001 calm"]


@pytest.mark.parametrize("command", [sft, dpo])
def test_supervised_training_gives_the_template_its_variables(command, template, tiny_model, write_rows, tmp_path):
    rows = write_rows([{"prompt": "q", "completion": "a", "chosen": "a", "rejected": "b"}])
    settings = [f"data.train_data={rows}", f"trainer.policy.model.path={tiny_model()}", "trainer.train_batch_size=1"]
    settings += [f"trainer.output_dir={tmp_path / 'run'}", "trainer.device=cpu", template]
    assert command(load_config([*settings, KWARGS])).metrics[-1]["tokens/trained"] == (2 if command is sft else 4)


def test_a_variable_that_cannot_take_effect_is_named(configure, caplog):
    with pytest.raises(ConfigError, match="cannot set 'tokenize'"):
        evaluate(configure("generator.chat_template_kwargs={tokenize: true}"))
    evaluate(configure(KWARGS))
    assert "chat_template_kwargs.mood has no effect" in caplog.text


def test_a_base_model_learns_to_end_its_turn_where_its_template_does(write_rows, tmp_path):
    base, tokenizer = tiny.save(tmp_path / "base", eos_token_id=0), tiny.tokenizer()
    tokenizer.eos_token = tiny.TOKENS[0]  # and not the template's <|im_end|>
    tokenizer.save_pretrained(base)
    rows = write_rows([{"prompt": "q", "completion": "aaaa", "row": 0}])
    training = [f"data.train_data={rows}", "trainer.train_batch_size=1", "trainer.epochs=40", "trainer.device=cpu"]
    training += [f"trainer.policy.model.path={base}", "trainer.policy.optimizer_config.lr=1e-2"]
    folder = sft(load_config([*training, f"trainer.output_dir={tmp_path / 'sft'}"])).folder
    scoring = [f"data.val_data={rows}", f"environment.env_class={ENVS}:Letter", "generator.kv_cache_tokens=1024"]
    scoring += [f"trainer.policy.model.path={folder / 'export'}", f"trainer.output_dir={tmp_path / 'eval'}"]
    assert evaluate(load_config([*scoring, "trainer.device=cpu"])).metrics[0]["eval/all/avg_score"] == 1
