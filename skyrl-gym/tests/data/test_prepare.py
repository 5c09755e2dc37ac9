"""GSM8K and HumanEval are the real files. The others are a few records in the published layouts."""

import base64
import json
import pickle
import zlib

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import skyrl_gym
from skyrl_gym.audit import Audit
from skyrl_gym.cli import app
from skyrl_gym.data import read_rows


@pytest.fixture
def prepare(tmp_path):
    def prepare(name, train, validation=None, *options):
        for split, source in {"train": train, "validation": validation}.items():
            if isinstance(source, list):
                (path := tmp_path / f"{split}.json").write_text(json.dumps(source))
                source = path
            options += (f"--{split}={source}",) if source else ()
        return CliRunner().invoke(app, ["prepare", name, f"--output-dir={tmp_path}/out", *options])

    return prepare


def score(tmp_path, reply, split="train", **settings):
    row = read_rows(tmp_path / f"out/{split}.parquet")[0]
    with skyrl_gym.make(row.env_class, env_config=settings, extras=row.extras) as env:
        env.init(row.prompt)
        return env.step(reply)["reward"]


def test_gsm8k(prepare, public_data, tmp_path):
    result = prepare("gsm8k", public_data / "gsm8k/train.jsonl", public_data / "gsm8k/test.jsonl")
    assert "train.parquet: 7473 rows" in result.output and "validation.parquet: 1319 rows" in result.output
    assert (score(tmp_path, "#### 72"), score(tmp_path, "#### 18", "validation")) == (1, 1)
    assert pq.read_schema(tmp_path / "out/train.parquet").metadata[b"skyrl_gym.format_version"] == b"1"


def test_humaneval_holds_out_a_tenth(prepare, public_data, tmp_path):
    assert prepare("humaneval", public_data / "humaneval/HumanEval.jsonl.gz").exit_code == 0
    train, validation = (read_rows(tmp_path / f"out/{split}.parquet") for split in ("train", "validation"))
    assert len(train) + len(validation) == 164 and 8 <= len(validation) <= 25
    assert {finding.verdict for finding in Audit(skyrl_gym.spec("humaneval"), {}).run(validation, 3)} == {"pass"}


def test_math_drops_repeats_and_what_is_in_validation(prepare, tmp_path):
    dapo = [{"prompt": [{"content": text, "role": "user"}], "reward_model": {"ground_truth": "34"}} for text in "aab"]
    result = prepare("aime", dapo, [{"Problem": "b", "Answer": 25}])
    assert "left out, repeated: 1" in result.output and "left out, also in validation: 1" in result.output
    assert (score(tmp_path, "Answer: 34"), score(tmp_path, "Answer: 025", "validation")) == (1, 1)


def test_spider_shows_the_schema_and_drops_tasks_that_cannot_be_graded(prepare, tmp_path, database):
    queries = ["select max(x) from t", "select x from t where 0", "select y from t", "select min(x) from t"]
    records = [{"db_id": "shop", "question": query, "query": query} for query in queries]
    result = prepare("spider", records[:3], records[3:], f"--set=db_path={tmp_path}")
    assert "gold query returns no rows: 1" in result.output and "gold query fails: 1" in result.output
    assert "CREATE TABLE t (x integer)" in read_rows(tmp_path / "out/train.parquet")[0].prompt[0]["content"]
    assert score(tmp_path, "<think></think><solution>select 2</solution>", db_path=str(tmp_path)) == 1
    assert "needs the setting 'db_path'" in prepare("spider", records).output


def lcb(question, private):
    public = [{"input": "1", "output": "2", "testtype": "functional"}]
    return {
        "question_content": question,
        "starter_code": "class Solution:\n    def twice(self, n: int) -> int:\n",
        "public_test_cases": json.dumps(public),
        "private_test_cases": base64.b64encode(zlib.compress(pickle.dumps(private))).decode(),
        "metadata": '{"func_name": "twice"}',
    }


def test_livecodebench_uses_the_private_cases(prepare, tmp_path):
    private = json.dumps([{"input": "5", "output": "10", "testtype": "functional"}])
    assert prepare("livecodebench", [lcb("a", private)], [lcb("b", private)]).exit_code == 0
    reply = "```python\nclass Solution:\n    def twice(self, n): return {}\n```"
    assert [score(tmp_path, reply.format(value)) for value in ("2 * n", "n + 1")] == [1, 0]


def test_livecodebench_never_loads_a_pickle(prepare, tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "loaded"), "w")

    assert "not plain text" in prepare("livecodebench", [lcb("a", Writes())]).output
    assert not (tmp_path / "loaded").exists()


def test_search_qa(prepare, tmp_path, corpus):
    prepare(
        "search_qa", [{"question": "a", "golden_answers": ["Paris", "Lutetia"]}], [{"question": "b", "answer": "Rome"}]
    )
    assert score(tmp_path, "<answer>lutetia</answer>", corpus=corpus) == 1


@pytest.mark.parametrize(
    ("name", "records", "message"),
    [
        ("gsm", [], "unknown data set"),
        ("gsm8k", [{"question": "a"}], "row 1 (line 1): a row of gsm8k needs 'answer'"),
        ("gsm8k", [{"question": "a", "answer": "many"}], "'many' is not one number"),
        ("gsm8k", [{"question": "a", "answer": "1"}], "no row is left"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_no_file(prepare, tmp_path, name, records, message):
    result = prepare(name, records)
    assert result.exit_code == 1 and message in result.stderr
    assert list(tmp_path.glob("out/*")) == list(tmp_path.glob("out/.*")) == []
