"""SWE-bench in an image, under podman. The image is made from this machine's programs, so no registry is needed."""

import pytest
from images import image_of_host
from repository import FIX, git, make_instance
from scripted import call, observations, play

pytestmark = pytest.mark.integrations


@pytest.fixture(scope="module")
def row(tmp_path_factory):
    """In the form of the hub's newer rows. The image's clone has the later commit too."""
    folder = tmp_path_factory.mktemp("image")
    row = make_instance(clone := folder / "testbed")
    git(clone, "checkout", "--detach", row["base_commit"])
    script = [
        "#!/bin/bash\nset -uxo pipefail\ncd /testbed",
        f"git checkout {row['base_commit']} tests/test_sums.py",
        f"git apply -v - <<'END'\n{row['test_patch']}END",
        ": '>>>>> Start Test Output'\npython3 -m unittest -v tests.test_sums\n: '>>>>> End Test Output'",
    ]
    with image_of_host(folder, {"testbed": clone}, python=True) as image:
        yield {**row, "image": image, "log_parser": "parse_log_django", "eval_script": "\n".join(script)}


TASK = {"task": "swe_bench", "sandbox": {"backend": "podman"}}


async def test_the_fix_scores_1_and_the_later_history_is_gone(row):
    result = await play(TASK, call("bash", command="git log --all --oneline | wc -l"), FIX, "Done.", row=row)
    assert result.reward == 1, result.trajectory.failure
    assert (observations(result)[0], result.submission) == ("1", row["patch"])


async def test_a_wrong_edit_scores_0(row):
    result = await play(TASK, call("replace", path="sums.py", old="a - b", new="a"), "Done.", row=row)
    assert (result.reward, result.trajectory.metrics["pass_to_pass"]) == (0, 1)


async def test_a_missing_image_is_a_failure(row):
    result = await play(TASK, "Done.", row={**row, "image": "localhost/not-pulled"})
    assert result.reward is None and "not-pulled" in result.trajectory.failure.message
