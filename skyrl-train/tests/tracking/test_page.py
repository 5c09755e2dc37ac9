"""The page in Chromium, on real runs, at the widths of a laptop and a phone."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import seeing
from conftest import COMMAND, ENVS
from envs import HOSTILE

from skyrl_gym.envs import deregister, register
from skyrl_gym.rollout import ChatFormat
from skyrl_train import load_config, train
from skyrl_train.checkpoints.folders import claim
from skyrl_train.tracking.text import printable

pytestmark = pytest.mark.integrations

SCREENS = {
    "laptop": {"viewport": {"width": 1366, "height": 768}},
    "phone": {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True},
}
CALL = json.dumps({"name": "look", "arguments": {"at": "<img src=x>"}})
REWARD, SCORE = "reward/avg_raw_reward", "eval/all/avg_score"


@pytest.fixture(scope="module")
def make_run(tmp_path_factory, tiny_model):
    """Trains on three rows, of which one fails. The model's own text comes between thinking and a call."""
    folder = tmp_path_factory.mktemp("runs")
    rows = [{"prompt": f"say {row}", "row": row, "answer": f"truth{row}"} for row in range(3)]
    rows[1] |= {"env_class": "faulty_on_the_page", "fault": "raise"}
    register("faulty_on_the_page", f"{ENVS}:Faulty")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def make(name, *overrides):
        settings = [f"data.{part}_data={folder / 'rows.jsonl'}" for part in ("train", "val")]
        settings += [f"environment.env_class={ENVS}:Graded", f"trainer.policy.model.path={tiny_model()}"]
        settings += [f"trainer.output_dir={folder / name}", "trainer.device=cpu", "trainer.train_batch_size=3"]
        settings += ["trainer.max_training_steps=6", "trainer.eval_interval=3", "generator.n_samples_per_prompt=4"]
        settings += ["generator.sampling_params.max_generate_length=4", "generator.kv_cache_tokens=4096"]
        settings += ["generator.eval_sampling_params.temperature=1"]
        with pytest.MonkeyPatch.context() as patch:
            wrapped = f"<think>{HOSTILE}</think>%s<tool_call>{CALL}</tool_call>"
            patch.setattr(
                ChatFormat, "reply_text", lambda self, ids, own=ChatFormat.reply_text: wrapped % own(self, ids)
            )
            return train(load_config([*settings, *overrides]))

    yield make
    deregister("faulty_on_the_page")


@pytest.fixture(scope="module")
def runs(make_run):
    return [make_run("first"), make_run("second", "trainer.seed=5")]


@pytest.fixture(scope="module")
def stored(runs):
    """The first run's episodes that have these values, read without our code."""
    rows = pq.read_table(runs[0].folder / "episodes").to_pylist()
    return lambda **where: [row for row in rows if where.items() <= row.items()]


@pytest.fixture(scope="module")
def serve():
    servers = {}

    def address(*folders):
        if folders not in servers:
            process = subprocess.Popen([COMMAND, "view", *folders, "--port", "0"], stdout=subprocess.PIPE, text=True)
            servers[folders] = process, process.stdout.readline().strip()
        return servers[folders][1]

    yield address
    for process, _ in servers.values():
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "these tests need Chromium on PATH"
    no_network = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[no_network, "--disable-gpu"])


@pytest.fixture(scope="module")
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=15_000)
    return expect


@pytest.fixture(params=SCREENS)
def page(request, browser, tmp_path):
    """A tab that must end with no error, no request to elsewhere, and nothing wider than the screen."""
    page, faults = browser.new_page(**SCREENS[request.param]), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda sent: re.match(r"http://127\.0\.0\.1:|file:|data:", sent.url) or faults.append(sent.url))
    yield page
    page.screenshot(path=tmp_path / "screen.png")
    width, foreign = page.evaluate("document.documentElement.scrollWidth"), page.locator("img, body * script").count()
    page.close()
    assert (faults, foreign) == ([], 0) and width <= SCREENS[request.param]["viewport"]["width"]


def chart(page, title):
    figure = page.locator("figure", has=page.get_by_text(title, exact=True)).first
    figure.locator(".u-over").wait_for()
    return figure


def plotted(figure, expression):
    return figure.evaluate(f"({{chart: {{plot}}}}) => {expression}")


def point(figure, step, value):
    """Where on the screen a point of a chart is, once that is in view."""
    figure.evaluate("figure => figure.scrollIntoView({block: 'center'})")
    box = figure.locator(".u-over").bounding_box()
    x, y = plotted(figure, f"[plot.valToPos({step}, 'x'), plot.valToPos({value}, 'y')]")
    return box["x"] + min(max(x, 1), box["width"] - 1), box["y"] + y


def press(page, place):
    (page.touchscreen.tap if page.evaluate("navigator.maxTouchPoints") else page.mouse.click)(*place)


def numbers(locator):
    return [*map(float, locator.all_inner_texts())]


def test_the_pictures_that_the_model_saw(page, expect, serve, configure, seeing_model, tmp_path):
    settings = [f"environment.env_class={ENVS}:Slides", f"environment.skyrl_gym.Slides.folder={tmp_path}"]
    settings += [
        "data={train_data: [], val_data: []}",
        "trainer.max_training_steps=1",
        "generator.n_samples_per_prompt=2",
    ]
    rows = [{"prompt": "say", "image": seeing.picture(0, (400, 200)), "row": 0}]
    run = train(configure(*settings), model=seeing_model("gemma3"), dataset=rows)
    page.goto(serve(run.folder))
    expect(page.locator(".pictures img")).to_have_js_property("naturalWidth", 400)
    page.locator("article.card").last.click()
    expect(page.locator("dialog .pictures img").nth(1)).to_have_js_property("naturalWidth", 16)
    page.screenshot(path=tmp_path / "pictures.png")
    page.goto(serve(run.folder))
    page.get_by_label("Text").fill("base64")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text(re.compile("^0 episodes"))


def test_curves(page, expect, serve, runs):
    page.goto(serve(runs[0].folder, runs[1].folder))
    rewards = [[line[REWARD] for line in run.metrics[1:]] for run in runs]
    figure = chart(page, REWARD)
    assert plotted(figure, "plot.data.slice(1)") == [pytest.approx(each, rel=1e-5) for each in rewards]
    assert figure.locator("canvas").bounding_box()["width"] > 300
    expect(page.locator("section", has_text="Settings that differ").locator("td")).to_have_text(
        ["trainer.seed", "0", "5"]
    )

    page.mouse.move(*point(figure, 2, rewards[0][1]))
    expect(figure.locator(".readout")).to_contain_text(f"second {rewards[1][1]:.4g} at step 2")
    page.mouse.down()
    page.mouse.move(*point(figure, 4.5, rewards[0][1]), steps=3)
    page.mouse.up()
    expect(page.get_by_label("To step")).to_have_value("5")
    page.get_by_label("From step").fill("3")  # a phone has no drag
    page.keyboard.press("Enter")
    assert plotted(chart(page, SCORE), "[plot.scales.x.min, plot.scales.x.max]") == [3, 5]
    page.get_by_role("button", name="All steps").click()
    assert plotted(figure, "[plot.scales.x.min, plot.scales.x.max]") == [1, 6]

    page.get_by_label("Smoothing").fill("1")  # weights halve at each step
    assert plotted(figure, "plot.data[2][2]") == pytest.approx(fmean(rewards[0][:3], [1, 2, 4]), rel=1e-4)
    score, last = chart(page, SCORE), runs[0].metrics[-1]
    bounds = plotted(score, "plot.bands[0].series.map(at => plot.data[at].at(-1))")
    assert bounds == pytest.approx([last[f"{SCORE}_high"], last[f"{SCORE}_low"]], rel=1e-5)
    page.get_by_label("95% intervals").uncheck()
    assert plotted(score, "plot.bands") == []
    page.get_by_label("Find a metric").fill("entropy")
    chart(page, "policy/entropy")

    press(page, point(score, 3, runs[1].metrics[3][SCORE]))
    expect(page.get_by_role("status")).to_have_text("3 episodes at step 3")
    expect(page.get_by_label("Run", exact=True)).to_have_value("1")


def test_from_a_point_to_its_groups_to_a_prompt_through_training(page, expect, serve, runs, stored):
    page.goto(serve(runs[0].folder))
    press(page, point(chart(page, REWARD), 2, runs[0].metrics[2][REWARD]))
    expect(page.get_by_role("status")).to_have_text("12 episodes at step 2")
    expect(page.get_by_role("status")).to_be_in_viewport()
    group = page.locator(".group", has_text="truth2")
    advantages = sorted((row["advantage"] for row in stored(step=2, ground_truth="truth2")), reverse=True)
    assert numbers(group.locator(".advantage")) == pytest.approx(advantages, rel=1e-2)
    first, second = (group.locator(".card").nth(at).bounding_box() for at in (0, 1))
    assert first["y"] == second["y"] and first["x"] < second["x"]

    group.get_by_role("button", name="Follow this prompt").click()
    expect(page.get_by_role("status")).to_have_text("27 episodes of this prompt")
    page.reload()  # the address holds the search
    expect(page.locator(".group .prompt")).to_have_text(["say 2"] * 9)
    means = [fmean(row["reward"] for row in stored(step=n, phase="train", ground_truth="truth2")) for n in range(1, 7)]
    assert plotted(chart(page, "Mean reward of this prompt"), "plot.data[1].slice(1)") == pytest.approx(means)


def test_search_and_filters(page, expect, serve, runs, stored):
    page.goto(serve(runs[0].folder))
    status = page.get_by_role("status")
    expect(status).to_have_text("15 episodes at step 6")
    page.get_by_label("Text").fill("MORE, ROW 2")
    page.keyboard.press("Enter")
    expect(status).to_have_text("27 episodes")
    expect(page.locator(".found mark").first).to_have_text("more, row 2")
    page.get_by_text("Filters").click()
    rewards = sorted(row["reward"] for row in stored(ground_truth="truth2"))
    page.get_by_label("Reward from").fill(repr(rewards[20]))
    page.keyboard.press("Enter")
    expect(status).to_have_text(f"{sum(reward >= rewards[20] for reward in rewards)} episodes")

    for label, choice, where in [
        ("Environment", "Graded", {"env": "Graded"}),
        ("Stop reason", "length", {"stop_reason": "length"}),
        ("Failure", "failed", {"ground_truth": "truth1"}),
    ]:
        page.get_by_role("button", name="Latest").click()
        expect(status).to_have_text("15 episodes at step 6")
        page.get_by_label(label).select_option(label=choice)
        expect(status).to_have_text(f"{len(stored(**where))} episodes")
    page.get_by_label("Failure").select_option(label="any")
    page.get_by_role("button", name="More").click()
    expect(page.locator(".list .card")).to_have_count(len(stored()))


def test_an_episode_with_its_thinking_calls_and_tokens(page, expect, serve, runs, stored):
    page.goto(serve(runs[0].folder) + "#step=2")
    row = max(stored(step=2, ground_truth="truth0"), key=lambda row: row["reward"])
    page.locator(".group", has_text="truth0").locator(".figures").first.click()
    dialog = page.get_by_role("dialog")
    expect(dialog.locator(".thinking pre")).to_have_text([printable(HOSTILE)] * 2)
    expect(dialog.locator(".call")).to_have_text(["tool call lookat: <img src=x>"] * 2)
    expect(dialog).to_contain_text(f"turn 2 · reward {row['turns'][1]['reward']:.3g}")
    assert page.title() == "first"
    dialog.get_by_label("Show").select_option("written")
    expect(dialog.locator(".sampled pre").last).to_have_text(printable(row["messages"][-2]["content"]))

    def shades():
        colours = dialog.locator(".token.loss").evaluate_all("all => all.map(each => each.style.backgroundColor)")
        return [float(colour.rpartition(",")[2].strip(" )")) for colour in colours]

    dialog.get_by_label("Show").select_option("logprob")
    expect(dialog.locator(".token")).to_have_count(len(row["tokens"]))
    masks = dialog.locator(".token").evaluate_all("all => all.map(each => each.classList.contains('loss'))")
    logprobs = [logprob for logprob in row["logprobs"] if logprob is not None]
    assert masks == row["loss_mask"]
    assert shades() == pytest.approx([0.75 * each / min(logprobs) for each in logprobs], abs=0.01)
    dialog.locator(".token.loss").first.click()
    expect(dialog.locator(".readout")).to_contain_text(f"carries loss · logprob {logprobs[0]:.4g}")
    dialog.get_by_label("Show").select_option("gap")
    expect(dialog).to_contain_text("The darkest shade is a gap of 0.001")
    assert max(shades()) < 0.05  # the two agree


def test_what_is_wrong_comes_first_with_its_episodes(page, expect, serve, runs):
    page.goto(serve(runs[0].folder))
    notice = page.locator(".notice", has_text=f"{REWARD} leaves out 24 episodes that failed")
    notice.locator("summary").click()
    expect(notice.locator(".card", has_text="the answer").first).to_be_visible()
    assert notice.bounding_box()["y"] < chart(page, SCORE).bounding_box()["y"]
    notice.get_by_role("button", name="Show these episodes").click()
    expect(page.get_by_role("status")).to_have_text("4 episodes at step 6")


def test_the_page_follows_a_run(page, expect, serve, make_run, tmp_path):
    folder = make_run(tmp_path.name, "trainer.max_training_steps=1").folder
    with claim(folder, "rl"):  # as a live run does
        page.goto(serve(folder))
        expect(page.locator("h1")).to_contain_text("step 1, running")
    make_run(tmp_path.name, "trainer.max_training_steps=2")
    expect(page.locator("h1")).to_contain_text("step 2, not running")
    expect(page.get_by_role("status")).to_have_text("15 episodes at step 2")
    expect(chart(page, REWARD).locator(".readout")).to_contain_text("at step 2")


def test_an_older_run_beside_an_agents(page, expect, serve):
    root = Path(__file__).parents[3]
    page.goto(serve(root / "skyrl-train/tests/stored/v1/rl", root / "skyrl-agent/tests/stored/v1/run"))
    expect(page.get_by_role("status")).to_contain_text("Some steps kept only a few samples")
    chart(page, REWARD)
    page.get_by_label("Run", exact=True).select_option(label="run")
    page.locator(".group", has_text="say 3").locator(".figures").click()
    expect(page.get_by_role("dialog")).to_contain_text("Solve the task step by step")


def test_the_report_needs_nothing_but_itself(page, expect, runs, tmp_path):
    page.goto(Path(shutil.copy(runs[0].folder / "report.html", tmp_path)).as_uri())
    expect(page.locator(".notice .card", has_text="the answer").first).to_be_visible()
    press(page, point(chart(page, REWARD), 2, runs[0].metrics[2][REWARD]))
    expect(page.get_by_role("status")).to_contain_text("3 episodes at step 2")
    page.locator(".group", has_text="Graded").locator(".figures").first.click()
    expect(page.locator("dialog .thinking pre").first).to_have_text(printable(HOSTILE))
    assert page.title() == "first"


@pytest.mark.parametrize("page", ["laptop"], indirect=True)
def test_the_parts_of_a_reward_are_shown(page, expect, serve):
    folder = Path(__file__).parents[1] / "stored/episodes-v1"
    page.goto(serve(folder) + "#step=1")
    parts = json.loads((folder / "expected.json").read_text())["reward_parts"]
    shown = " · ".join(f"{name} {value:.3g}" for name, value in parts)
    expect(page.locator(".list .card", has_text=shown).first).to_be_visible()
    assert len(parts) == 2


@pytest.mark.parametrize("page", ["laptop"], indirect=True)
def test_a_notebook_draws_each_reward_function(page, expect, tiny_model, tmp_path):
    def short(completions):
        return [1 / (1 + len(text)) for text in completions]

    def one(completions):
        return [1.0] * len(completions)

    trainer = {"output_dir": str(tmp_path / "run"), "max_training_steps": 2, "train_batch_size": 1}
    config = {"trainer": trainer, "generator": {"sampling_params": {"max_generate_length": 2}, "kv_cache_tokens": 999}}
    result = train(config, model=tiny_model(), dataset=[{"prompt": "say"}], reward_funcs=[short, one])
    page.set_content('<meta name="viewport" content="width=device-width">' + result._repr_html_())
    frame = page.frame_locator("iframe")
    figure = frame.locator("figure", has_text="Parts of the reward")
    expect(figure.locator("canvas")).to_be_visible()
    expect(figure.locator(".readout")).to_contain_text(f"short {result.metrics[-1]['reward/short']:.4g} at step 2")
    expect(frame.locator(".list .card").first).to_contain_text("one 1")
