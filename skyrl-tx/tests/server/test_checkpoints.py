import time
import urllib.error
import urllib.request

import numpy as np
import pytest
import tinker
import tiny
from serving import WAIT, Server, sample, score, train, until

BATCH = tiny.sequences(20, 31)


def test_a_run_resumes_with_its_optimizer_or_without(server):
    trainer, client = server.trainer(train_mlp=False), server.client()
    train(trainer, BATCH)
    path, saved = trainer.save_state("one").result(WAIT).path, score(trainer, BATCH)
    whole = client.create_training_client_from_state_with_optimizer(path).result(WAIT)
    weights_only = client.create_training_client_from_state(path).result(WAIT)
    np.testing.assert_array_equal(score(weights_only, BATCH), saved)
    for each in (trainer, whole, weights_only):
        train(each, BATCH[:1])
    np.testing.assert_array_equal(score(whole, BATCH), score(trainer, BATCH))
    assert np.abs(score(weights_only, BATCH) - score(trainer, BATCH)).max() > 0.01
    info = server.rest().get_weights_info_by_tinker_path(path).result(WAIT)
    assert (info.lora_rank, info.train_mlp, info.train_attn, info.base_model) == (4, False, True, server.model)


def test_a_name_is_taken_once_unless_overwritten(server):
    trainer = server.trainer()
    path = trainer.save_state("same").result(WAIT).path
    train(trainer, BATCH)
    with pytest.raises(tinker.RequestFailedError, match="overwrite=True"):
        trainer.save_state("same").result(WAIT)
    trainer.save_state("same", overwrite=True).result(WAIT)
    loaded = server.client().create_training_client_from_state(path).result(WAIT)
    np.testing.assert_array_equal(score(loaded, BATCH), score(trainer, BATCH))
    assert len(server.rest().list_checkpoints(trainer.model_id).result(WAIT).checkpoints) == 1


def test_listing_deleting_and_expiry(server):
    key = "tml-lister"
    trainer, rest = server.trainer(key, user_metadata={"purpose": "test"}), server.rest(key)
    state = trainer.save_state("a", user_metadata={"step": "1"}).result(WAIT).path
    sampler = trainer.save_weights_for_sampler("a", ttl_seconds=3600).result(WAIT).path
    trainer.save_weights_and_get_sampling_client().result(WAIT)

    (run,) = rest.list_training_runs().result(WAIT).training_runs
    assert (run.training_run_id, run.lora_rank, run.user_metadata) == (trainer.model_id, 4, {"purpose": "test"})
    assert (run.last_checkpoint.tinker_path, run.last_sampler_checkpoint.tinker_path) == (state, sampler)
    assert run.last_checkpoint.user_metadata == {"step": "1"} and run.last_checkpoint.expires_at is None
    assert run.last_sampler_checkpoint.expires_at.timestamp() == pytest.approx(time.time() + 3600, abs=WAIT)
    page = rest.list_user_checkpoints(limit=1, offset=1).result(WAIT)
    assert ([each.checkpoint_id for each in page.checkpoints], page.cursor.total_count) == (["weights/a"], 2)
    (session_id,) = rest.list_sessions().result(WAIT).sessions
    session = rest.get_session(session_id).result(WAIT)
    assert session.training_run_ids == [trainer.model_id]
    assert rest.get_sampler(session.sampler_ids[0]).result(WAIT).base_model == server.model

    folders = set((server.state_dir / "checkpoints").iterdir())
    rest.delete_checkpoint_from_tinker_path(state).result(WAIT)
    assert len(folders - set((server.state_dir / "checkpoints").iterdir())) >= 1
    client = trainer.create_sampling_client(sampler).result(WAIT)
    rest.set_checkpoint_ttl_from_tinker_path(sampler, 1).result(WAIT)
    until(lambda: not rest.list_checkpoints(trainer.model_id).result(WAIT).checkpoints)
    with pytest.raises((tinker.NotFoundError, ValueError), match="expired"):
        sample(client, [1])


@pytest.mark.parametrize("name", ["../out", "a/b", "..", "/etc/out", "a\\b", "a\0", "a\n", ""])
def test_a_name_cannot_leave_its_folder(name, server):
    trainer = server.trainer()
    for save in (trainer.save_state, trainer.save_weights_for_sampler, trainer.save_weights_external):
        with pytest.raises(tinker.BadRequestError, match="a name is"):
            save(name).result(WAIT)


def test_a_bad_age_recipient_is_named(server):
    trainer = server.trainer()
    with pytest.raises(tinker.BadRequestError, match="age_encryption_recipients"):
        trainer.save_weights_external("bad", age_encryption_recipients=["age1nonsense"]).result(WAIT)


def test_a_copy_shares_its_files_and_outlives_its_source(server):
    key = "tml-copier"
    trainer, rest, folder = server.trainer(key), server.rest(key), server.state_dir / "checkpoints"
    train(trainer, BATCH)
    before = set(folder.glob("*"))
    path = trainer.save_state("first", ttl_seconds=7200).result(WAIT).path
    copy = rest.copy_weights(path, "archive").result(WAIT)
    again = {"source_path": path, "ttl_seconds": 3600}
    twice = [
        server.http(key).post("/copy_weights", json=again, headers={"X-Idempotency-Key": "a"}).json() for _ in "12"
    ]
    listed = {each.tinker_path: each.expires_at for each in rest.list_user_checkpoints().result(WAIT).checkpoints}
    assert twice[0] == twice[1] and listed.keys() == {path, copy, twice[0]["tinker_path"]} and listed[copy] is None
    (files,) = set(folder.glob("*")) - before
    step = {"model_id": copy.split("/")[2], "seq_id": 1, "adam_params": {}}
    assert "load a checkpoint" in server.http(key).post("/optim_step", json=step).text

    for each in (path, twice[0]["tinker_path"]):
        rest.delete_checkpoint_from_tinker_path(each).result(WAIT)
    loaded = server.client(key).create_training_client_from_state_with_optimizer(copy).result(WAIT)
    np.testing.assert_array_equal(score(loaded, BATCH), score(trainer, BATCH))
    rest.delete_checkpoint_from_tinker_path(copy).result(WAIT)
    assert not files.exists()


def test_a_download_url_is_for_one_file_and_one_time(server):
    path = server.trainer().save_weights_external("out").result(WAIT).path
    url = server.rest().get_external_weights_urls(path).result(WAIT).urls["adapter_config.json"]
    assert b"lora_alpha" in urllib.request.urlopen(url).read()
    for altered in (
        url.replace("adapter_config.json", "adapter_model.safetensors"),
        url.replace("expires=", "expires=9"),
    ):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(altered)


def test_fsspec_storage_and_the_sweep_of_a_finished_session(llama, tmp_path):
    far = tmp_path / "far"
    with Server(llama, tmp_path / "state", "--checkpoint-dir", f"simplecache::file://{far}") as server:
        trainer = server.trainer()
        train(trainer, BATCH)
        path, saved = trainer.save_state("kept").result(WAIT).path, score(trainer, BATCH)
        trainer.save_state("brief", ttl_seconds=1).result(WAIT)
        trainer.save_weights_and_get_sampling_client().result(WAIT)
        server.clients.pop().close("success").result(WAIT)
        folders = (far, server.state_dir / "checkpoints", server.state_dir / "live")
        assert [len(list(each.iterdir())) for each in folders] == [2, 1, 1]
        server.engine().kill()  # the next one sweeps as it starts
        until(lambda: [len(list(each.iterdir())) for each in folders] == [1, 0, 0])
        loaded = server.client().create_training_client_from_state(path).result(WAIT)
        np.testing.assert_array_equal(score(loaded, BATCH), saved)


def test_a_damaged_checkpoint_is_named_and_never_trained_from(server):
    trainer, before = server.trainer(), set((server.state_dir / "checkpoints").glob("*/*"))
    path = trainer.save_state("cut").result(WAIT).path
    (file,) = set((server.state_dir / "checkpoints").glob("*/*")) - before
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(tinker.RequestFailedError, match="cut is damaged"):
        server.client().create_training_client_from_state(path).result(WAIT)
    assert server.rest().list_training_runs(limit=1).result(WAIT).training_runs[0].corrupted
