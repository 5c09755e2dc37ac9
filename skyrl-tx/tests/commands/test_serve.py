import signal
import sqlite3

import pytest
from serving import Server, has_ended, tx, until


def refusal(*arguments, **options):
    done = tx(*arguments, **options)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def test_version():
    assert tx("version").stdout == "tx 0.1.0+mono\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--max-lora-adapters", 0], "--max-lora-adapters"),
        (["--max-sequence-length", 5000], "context of 1024"),
        (["--tensor-parallel-size", 2], "need 2 devices"),
        (["--checkpoint-dir", "nowhere://bucket"], "cannot write checkpoints"),
        (["--max-disk-bytes", -1], "--max-disk-bytes"),
        (["--base-model", "./no/such/model"], "cannot open the model"),
    ],
)
def test_a_bad_start_is_one_message(flags, message, llama, tmp_path):
    assert message in refusal("serve", "--base-model", llama, "--state-dir", tmp_path, "--port", 0, *flags)


def test_a_state_folder_has_one_server_its_models_and_one_database(llama, folder_of, tmp_path):
    state = tmp_path / "state"
    command = ("serve", "--port", 0, "--state-dir", state, "--base-model")
    with Server(llama, state) as server:
        server.trainer().save_state("kept").result()
        assert "another server" in refusal(*command, llama)
        assert "cannot listen" in refusal(*command, llama, "--state-dir", tmp_path / "other", "--port", server.port)
        server.clients.pop().close("success").result()
        engine = server.engine()
        server.process.send_signal(signal.SIGINT)
        until(lambda: server.process.poll() is not None and has_ended(engine))
        assert "Traceback" not in server.log.read_text()
    assert "holds adapters for" in refusal(*command, folder_of("qwen3"))
    assert "another database" in refusal(
        *command, llama, env=server.env | {"TX_DATABASE_URL": f"sqlite:///{tmp_path}/b"}
    )
    with sqlite3.connect(state / "tx.db") as database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    assert "newer tx" in refusal(*command, llama)
