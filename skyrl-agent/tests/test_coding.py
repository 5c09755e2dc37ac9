import pytest
from scripted import call, observations, play

TASK = {"agent": "coding", "task": {"answer_file": "out.txt"}, "generator": {"max_generate_length": 5000}}


async def seen(*calls, task=TASK):
    return observations(await play(task, *calls, "Done."))


async def test_the_shell_keeps_its_state_and_a_file_is_the_answer():
    result = await play(
        TASK, call("bash", command="x=6; mkdir d; cd d"), "<bash>echo $((x * 7)) > ../out.txt; pwd</bash>", "Done."
    )
    assert (observations(result), result.submission) == (["(no output)", "<result>/workspace/d</result>"], "42")
    assert result.outcome == "solved"


async def test_a_command_that_never_ends_or_prints_bytes_is_an_observation():
    task = {**TASK, "tools": [{"name": "bash", "timeout": 2}]}
    commands = ["sleep 1000", r"printf 'a\xffb'; exit 3"]
    late, binary = await seen(*(call("bash", command=command) for command in commands), task=task)
    assert "limit on time" in late and binary == "a?b\n(exit code 3)"


async def test_the_editor_changes_only_text_that_is_there_once():
    _, twice, absent, changed, viewed, folder, missing = await seen(
        call("create", path="a b/$x.py", text="x = 1\ny = 1\n"),
        call("replace", path="a b/$x.py", old="= 1", new="= 2"),
        call("replace", path="a b/$x.py", old="z", new=""),
        call("replace", path="a b/$x.py", old="y = 1", new="y = 2"),
        call("view", path="/workspace/a b/$x.py", start=2),
        call("view", path="."),
        call("view", path="nowhere"),
    )
    assert "more than once" in twice and "not in the file" in absent and "1\tx = 1\n2\ty = 2" in changed
    assert (viewed, folder, missing) == ("2\ty = 2", "a b/", "Error: nowhere: No such file or directory")


async def test_an_edit_keeps_line_ends_and_bytes_that_are_not_utf8():
    *_, after = await seen(
        call("bash", command=r"printf 'caf\xe9\r\none\r\ntwo\r\n' > f"),
        call("replace", path="f", old="one\ntwo", new="1\n2"),
        call("bash", command="od -An -tx1 f | tr -d ' '"),
    )
    assert bytes.fromhex(after) == b"caf\xe9\r\n1\r\n2\r\n"


async def test_code_search_gives_files_and_lines():
    _, found, none, bad = await seen(
        call("bash", command="mkdir p; printf 'a\\ndef go():\\n' > p/m.py; echo 'def no' > n.txt"),
        call("search_code", pattern="def +[a-z]+", files="*.py"),
        call("search_code", pattern="--help"),
        call("search_code", pattern="("),
    )
    assert (found, none) == ("p/m.py:2:def go():", "No matches.") and bad.startswith("Error: grep")


@pytest.mark.parametrize("how", ["path", "link"])
async def test_no_path_leads_out_of_the_sandbox(tmp_path, how):
    (secret := tmp_path / "secret").write_text("42")
    path = str(secret) if how == "path" else "out.txt"
    result = await play(
        TASK,
        call("bash", command=f"ln -s {secret} out.txt"),
        call("view", path=path),
        call("create", path=path, text="x"),
        "Done.",
    )
    assert observations(result)[1].startswith("Error") and secret.read_text() == "42" and result.reward == 0
