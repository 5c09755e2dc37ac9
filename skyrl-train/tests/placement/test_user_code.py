import pickle
import shutil
import subprocess
import sys
from pathlib import Path

from skyrl_gym.envs import load_module
from skyrl_train.placement.user_code import UserCode


def test_a_node_without_the_files_gets_them_with_their_neighbours(tmp_path, monkeypatch):
    (tmp_path / "mine/tasks/deep").mkdir(parents=True)
    files = {
        "env.py": "import tasks\ndef answer():\n    import beside, tasks.deep\n    return beside.A + tasks.deep.B",
        "beside.py": "A = 40",
        "tasks/__init__.py": "",
        "tasks/deep/__init__.py": "B = 2",
    }
    for name, text in files.items():
        (tmp_path / "mine" / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    function = pickle.dumps(load_module("mine/env.py").answer)
    code = UserCode.of_this_process()
    del sys.modules["tasks"]
    assert not any("site-packages" in path or "/skyrl_train/" in path for path in code.files)
    assert code.install().locate("mine/env.py:answer") == f"{tmp_path}/mine/env.py:answer"

    (tmp_path / "mine/beside.py").write_text("A = 'of an older checkout'")
    elsewhere = code.install()
    shutil.rmtree(tmp_path / "mine")
    script = f"from skyrl_gym.envs import resolve; print(resolve({elsewhere.locate('mine/env.py:answer')!r}).load()())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "42\n"
    script = "import pickle, sys; code, data = pickle.load(sys.stdin.buffer); print(code.unpickle(data)())"
    assert subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps((elsewhere, function))) == b"42\n"
    assert elsewhere.locate("package.module:Class") == "package.module:Class"
    assert Path(elsewhere.locate("mine/env.py")).is_file()
    shutil.rmtree(elsewhere.root)
