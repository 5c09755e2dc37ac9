"""The examples, on SmolLM2-135M-Instruct."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from skyrl_agent import load_result
from skyrl_agent.cli import app

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL_CACHE = "backend.engine.kv_cache_tokens=4096"


def evaluated(example, folder, *overrides):
    arguments = ["run", str(EXAMPLES / example / "task.yaml"), f"--output-dir={folder}", SMALL_CACHE, *overrides]
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return [load_result(path) for path in sorted(folder.glob("episodes/*.json"))]


def test_memagent_reads_a_document_ten_times_its_context(tmp_path):
    from transformers import AutoTokenizer

    from skyrl_agent.plan import Plan

    plan = Plan(EXAMPLES / "memagent/task.yaml")
    document = plan.rows("val_data")[0].extras["document"]
    [result] = evaluated("memagent", tmp_path / "out")
    tokenizer, trajectory = AutoTokenizer.from_pretrained(plan.file.model), result.trajectory
    assert len(tokenizer.encode(document)) >= 10 * 512
    assert max(len(turn.context) + len(turn.reply.ids) for turn in trajectory.turns) <= 512
    shown = [tokenizer.decode(trajectory.context_ids(turn)) for turn in range(len(trajectory.turns) - 1)]
    assert "".join(text.partition("Text:\n")[2].partition("\n\nYour notes so far")[0] for text in shown) == document
    assert result.reward is not None and trajectory.messages[-2]["content"].startswith("Your notes:")


def test_web_research_reads_a_loopback_site(tmp_path, serve):
    pages = [json.loads(line) for line in (EXAMPLES / "web_research/pages.jsonl").read_text().splitlines()]
    site, visits = {f"/{page['title']}": f"<p>{page['text']}</p>" for page in pages}, []
    host = serve(lambda path, headers, body: visits.append(path) or (200, site[path], {"Content-Type": "text/html"}))
    # The corpus has titles and addresses alone, so an answer can only come from the site.
    listed = [{"title": page["title"], "url": f"http://{host}/{page['title']}", "text": ""} for page in pages]
    (corpus := tmp_path / "index.jsonl").write_text("\n".join(map(json.dumps, listed)))
    settings = f"task.corpus={corpus}", "task.fetch=true", f"task.allow_private={host}"
    shown = json.dumps(yaml.safe_load((EXAMPLES / "web_research/task.yaml").read_text())["agent"]["examples"])
    shown = re.sub(r"<result>(\w+)</result>", rf"<result>http://{host}/\1\\n\1</result>", shown)  # as results now look
    shown = shown.replace("<read>", f"<read>http://{host}/")
    results = evaluated("web_research", tmp_path / "out", *settings, f"agent.examples={shown}")
    assert visits and any(result.outcome == "solved" for result in results), results[0].trajectory.messages[13:]


def test_mini_swe_agent_trains_a_step_through_the_proxy(tmp_path):
    from skyrl_agent.integrations.skyrl_train import train

    venv = EXAMPLES.parents[1] / ".tools/agent-mini"
    subprocess.run(["uv", "venv", "--quiet", "--allow-existing", "--python", sys.executable, venv], check=True)
    install = ["uv", "pip", "install", "--quiet", "--exclude-newer=2026-12-20T00:00:00Z"]
    subprocess.run([*install, "--python", venv, "mini-swe-agent==2.4.6"], check=True)
    # Its folder is read-only in the sandbox, so the bytecode is written out here.
    writing = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    subprocess.run([venv / "bin/python", "-c", "import litellm, openai.resources"], env=writing, check=True)
    settings = f"sandbox.environments={venv}", f"trainer.output_dir={tmp_path}", SMALL_CACHE
    [step] = train(EXAMPLES / "mini_swe_agent/task.yaml", settings).metrics
    assert step["rollout/failed"] == 0 and step["episodes/generator/turns"] == 8
    assert 0 < step["reward/avg_raw_reward"] < 1 and step["policy/grad_norm"] > 0
    assert step["policy/logprob_gap"] < 1e-4
