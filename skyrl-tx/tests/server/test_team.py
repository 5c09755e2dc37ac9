"""Running a server for a team: keys, quotas, pruning, metrics and the log."""

import contextlib
import csv
import re

import httpx
import pytest
import tinker
import tiny
from serving import WAIT, Server, datum, sample, score, train
from tx.run.cli import app
from typer.testing import CliRunner

BATCH = tiny.sequences(20, 31)
QUOTA = 200_000  # bytes: a run of rank 4 and two of its saved states, and not a third


@pytest.fixture(scope="module")
def team(llama, tmp_path_factory):
    """A server with the settings that the shared one lacks. It gets its first key in the first test."""
    flags = ("--max-disk-bytes", QUOTA, "--loss-reduction", "mean", "--adapt-tied-unembedding")
    with Server(llama, tmp_path_factory.mktemp("team") / "state", *flags) as running:
        yield running


def command(server, *words, status=0):
    done = CliRunner().invoke(app, [*words, "--state-dir", str(server.state_dir)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def new_key(server, name):
    return command(server, "keys", "add", name).strip()


def usage(server):
    return {row["name"]: row for row in csv.DictReader(command(server, "usage").splitlines(), delimiter="\t")}


def on_disk(server):
    return sum(file.stat().st_size for file in server.state_dir.glob("*/*/state.safetensors"))


def test_keys_are_stored_hashed_and_close_the_server(team):
    def status(key, route="/training_runs", **headers):
        return team.http(key).get(route, headers=headers).status_code

    metrics = f"{team.url}/metrics"
    assert (status("tml-any"), status("any"), status("tml-any", Host="example.test")) == (200, 401, 401)
    assert (status("", metrics), status("", metrics, Host="example.test")) == (200, 401)
    key = new_key(team, "lab")
    assert (status(key), status("tml-any"), status(key, Host="example.test")) == (200, 401, 200)
    assert (status("", metrics), status("", metrics, Authorization=f"Bearer {key}")) == (401, 200)
    assert not any(key.encode() in file.read_bytes() for file in team.state_dir.iterdir() if file.is_file())
    command(team, "keys", "revoke", "lab")
    assert (status(key), status("tml-any")) == (401, 401)
    assert command(team, "keys", "list").split()[::2] == ["lab", "revoked"]


def test_the_mean_over_examples_and_a_tied_unembeddings_adapter_are_server_options(team, server):
    key, norms = new_key(team, "options"), []
    for trainer in (server.trainer(train_unembed=False), team.trainer(key, train_unembed=False)):
        for tokens in BATCH:
            trainer.forward_backward([datum(tokens)], "cross_entropy")
        norms.append(trainer.optim_step(tinker.AdamParams()).result(WAIT).metrics["grad_norm:mean"])
    assert norms[0] == pytest.approx(2 * norms[1])
    path = team.trainer(key).save_state("whole").result(WAIT).path
    assert team.rest(key).get_weights_info_by_tinker_path(path).result(WAIT).train_unembed


def test_a_tenant_over_its_quota_is_refused_and_the_others_go_on(team):
    full, other = new_key(team, "full"), new_key(team, "other")
    trainer, neighbour = team.trainer(full), team.trainer(other)
    train(trainer, BATCH)
    paths = [trainer.save_state(name).result(WAIT).path for name in "ab"]
    refusal = f"over its disk quota of {QUOTA:,}.*Delete checkpoints"
    with pytest.raises(tinker.RequestFailedError, match=refusal):
        trainer.save_state("c").result(WAIT)
    with pytest.raises(tinker.BadRequestError, match=refusal):
        team.trainer(full)

    train(neighbour, BATCH)
    shared = neighbour.save_state("theirs").result(WAIT).path
    assert len(sample(neighbour.save_weights_and_get_sampling_client().result(WAIT), [1]).sequences[0].tokens) == 6
    team.rest(other).publish_checkpoint_from_tinker_path(shared).result(WAIT)
    with pytest.raises(tinker.BadRequestError, match=refusal):
        team.rest(full).copy_weights(shared, "archive").result(WAIT)

    # What takes no more room still works, and deleting makes room.
    train(trainer, BATCH)
    trainer.save_state("a", overwrite=True).result(WAIT)
    team.rest(full).copy_weights(paths[0], "archive").result(WAIT)
    team.rest(full).delete_checkpoint_from_tinker_path(paths[1]).result(WAIT)
    trainer.save_state("c").result(WAIT)
    assert 0.8 * QUOTA < int(usage(team)["full"]["total_bytes"]) <= QUOTA


def test_pruning_frees_a_revoked_keys_files_and_no_others(team):
    leaver, stayer = new_key(team, "leaver"), new_key(team, "stayer")
    kept = team.trainer(stayer)
    train(kept, BATCH)
    command(team, "prune")  # what earlier tests left to expire
    before, trainer = on_disk(team), team.trainer(leaver)
    train(trainer, BATCH[:1])
    shared, expected = trainer.save_state("shared").result(WAIT).path, score(trainer, BATCH)
    trainer.save_weights_and_get_sampling_client().result(WAIT)
    team.rest(leaver).publish_checkpoint_from_tinker_path(shared).result(WAIT)
    copy = team.rest(stayer).copy_weights(shared, "archive").result(WAIT)
    left = team.clients.pop()  # its session stays open
    command(team, "keys", "revoke", "leaver")
    row, written = usage(team)["leaver"], on_disk(team) - before
    assert (row["key"], row["runs"], row["checkpoints"]) == ("revoked", "1", "2")
    assert int(row["total_bytes"]) == pytest.approx(written, rel=0.05)

    assert "no key is named 'nobody'" in command(team, "prune", "--name", "nobody", status=1)
    assert "leaver" in command(team, "prune", "--revoked", "--dry-run") and "leaver" not in command(team, "prune")
    assert on_disk(team) - before == written
    assert "stayer" not in command(team, "prune", "--revoked")
    listed = usage(team)
    assert listed["leaver"]["total_bytes"] == listed["leaver"]["request_bytes"] == "0"
    assert on_disk(team) - before == int(listed["stayer"]["checkpoint_bytes"])
    loaded = team.client(stayer).create_training_client_from_state(copy).result(WAIT)
    assert (score(loaded, BATCH) == expected).all()
    train(kept, BATCH)
    with contextlib.suppress(tinker.AuthenticationError):
        left.close("success").result(WAIT)


def test_metrics_count_the_work_and_the_log_holds_no_key_and_no_content(server):
    key, before, start = "tml-SECRET", server.metrics(), len(server.log.read_text())
    trainer = server.trainer(key, user_metadata={"note": "PRIVATE"})
    train(trainer, BATCH)
    sample(trainer.save_weights_and_get_sampling_client().result(WAIT), [1, 2, 3], 2, stop=["PRIVATE"])
    path = trainer.save_weights_external("PRIVATE").result(WAIT).path
    url = server.rest(key).get_external_weights_urls(path).result(WAIT).urls["adapter_config.json"]
    assert httpx.get(url, trust_env=False).is_success
    assert server.http(key).get("/PRIVATE%0Aforged=line").status_code == 404
    with pytest.raises(tinker.RequestFailedError):
        trainer.save_weights_external("PRIVATE").result(WAIT)

    added = (now := server.metrics()) - before
    tokens = {kind: added["tx_tokens_total", server.model, kind] for kind in ("forward_backward", "prompt", "sample")}
    assert tokens == {"forward_backward": 49, "prompt": 3, "sample": 12}
    assert added["tx_requests_total", server.model, "save_weights_external", "user_error"] == 1
    assert added["tx_request_seconds_count", server.model, "optim_step"] == 1
    assert added["tx_http_requests_total", "POST", "/api/v1/optim_step", "200"] == added["tx_runs",] == 1
    assert added["tx_disk_bytes",] > 0 and (now["tx_engine_ready",], now["tx_queued_requests",]) == (1, 0)

    log = server.log.read_text()[start:]
    assert re.search(r"tenant=key:\w{8} method=POST route=/api/v1/asample status=200 seconds=", log)
    assert re.search(r"kind=sample outcome=ok seconds=\S+ sample_tokens=12 prompt_tokens=3\n", log)
    assert not re.search(f"SECRET|PRIVATE|forged|{url.rpartition('=')[2]}", log + str(now))
