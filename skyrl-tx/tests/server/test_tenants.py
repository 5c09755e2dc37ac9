import contextlib
import json

import pytest
import tinker
import tiny
import zstandard
from serving import WAIT, Server, pass_body, sample, score

BATCH = tiny.sequences(20)


def test_a_second_key_cannot_touch_the_first_ones_work(server):
    trainer, owner, other = server.trainer("tml-first"), server.http("tml-first"), server.http("tml-second")
    run, path = trainer.model_id, trainer.save_weights_for_sampler("mine").result(WAIT).path
    trainer.save_weights_external("mine").result(WAIT)
    session, sampler = run.partition(":")[0], trainer.create_sampling_client(path).result(WAIT)._sampling_session_id
    own_session = other.post("/create_session", json={}).json()["session_id"]
    draw = {"prompt": {"chunks": [{"tokens": [1]}]}, "sampling_params": {"max_tokens": 1}}
    future = owner.post("/asample", json=draw | {"sampling_session_id": sampler, "seq_id": 0}).json()["request_id"]
    saved = f"/training_runs/{run}/checkpoints"
    attempts = [
        *(("GET", route, None) for route in (f"/training_runs/{run}", saved, f"/sessions/{session}")),
        ("GET", f"/samplers/{sampler}", None),
        ("GET", f"{saved}/external_weights/mine/external_weights_urls", None),
        ("DELETE", f"{saved}/sampler_weights/mine", None),
        ("POST", f"{saved}/sampler_weights/mine/publish", None),
        ("PUT", f"{saved}/sampler_weights/mine/ttl", {"ttl_seconds": 1}),
        ("POST", f"/sessions/{session}/finish", None),
        ("POST", "/session_heartbeat", {"session_id": session}),
        ("POST", "/get_info", {"model_id": run}),
        ("POST", "/weights_info", {"tinker_path": path}),
        ("POST", "/retrieve_future", {"request_id": future}),
        ("POST", "/cancel_future", {"request_id": future}),
        ("POST", "/copy_weights", {"source_path": path}),
        ("POST", "/optim_step", {"model_id": run, "seq_id": 9, "adam_params": {}}),
        ("POST", "/save_weights", {"model_id": run, "seq_id": 9, "path": "theirs"}),
        ("POST", "/create_model", {"session_id": session, "model_seq_id": 0, "lora_config": {"rank": 4}}),
        ("POST", "/load_weights", {"session_id": own_session, "model_seq_id": 0, "path": path, "optimizer": False}),
        (
            "POST",
            "/create_sampling_session",
            {"session_id": own_session, "sampling_session_seq_id": 0, "model_path": path},
        ),
        ("POST", "/asample", draw | {"sampling_session_id": sampler, "seq_id": 0}),
        ("POST", "/asample", draw | {"model_path": path}),
        ("POST", f"{server.url}/oai/api/v1/completions", {"model": path, "prompt": "a"}),
    ]
    answers = [other.request(method, route, json=body) for method, route, body in attempts]
    for answer in [*answers, other.post("/forward_backward", content=pass_body(run, 9))]:
        assert answer.status_code == 404 and "this key has no" in answer.text, answer.request.url
    assert other.get("/training_runs").json()["training_runs"] == other.get("/checkpoints").json()["checkpoints"] == []
    assert len(owner.get(saved).json()["checkpoints"]) == 2


def test_a_published_checkpoint_can_be_used_and_not_changed(server):
    trainer, owner, other = server.trainer("tml-author"), server.rest("tml-author"), server.client("tml-reader")
    path = trainer.save_state("shared").result(WAIT).path
    owner.publish_checkpoint_from_tinker_path(path).result(WAIT)
    assert (score(other.create_training_client_from_state(path).result(WAIT), BATCH) == score(trainer, BATCH)).all()
    sampler = other.create_sampling_client(path).result(WAIT)
    assert len(sample(sampler, [1]).sequences[0].tokens) == 6
    with pytest.raises(tinker.NotFoundError):
        server.rest("tml-reader").delete_checkpoint_from_tinker_path(path).result(WAIT)
    owner.unpublish_checkpoint_from_tinker_path(path).result(WAIT)
    with pytest.raises((tinker.NotFoundError, ValueError), match="unpublished"):
        sample(sampler, [1])


def test_bodies_are_limited_after_decompression_too(server):
    http, zstd = server.http(), {"Content-Encoding": "zstd"}
    bomb = zstandard.compress(bytes(2**28))
    assert len(bomb) < 2**16
    assert http.post("/forward_backward", content=bomb, headers=zstd).status_code == 413
    assert http.post("/forward_backward", content=iter([bytes(2**19)] * 3)).status_code == 413
    whole = zstandard.compress(pass_body(server.trainer().model_id, 1))
    for broken in (b"not zstd", whole[:-9]):
        assert "not valid zstd" in http.post("/forward_backward", content=broken, headers=zstd).text
    assert "does not offer POST /api/v1/create_custom_loss" in http.post("/create_custom_loss", json={}).text


@contextlib.contextmanager
def paused(engine):
    engine.suspend()
    try:
        yield
    finally:
        engine.resume()


def test_a_resent_request_is_applied_once_and_a_full_queue_takes_no_more(llama, tmp_path, database_env):
    with Server(llama, tmp_path / "state", "--max-queue-depth", 2, env=database_env) as server:
        run, http = server.trainer().model_id, server.http()
        step = {"model_id": run, "seq_id": 4, "adam_params": {}}
        with paused(server.engine()):
            ids = {http.post("/forward_backward", content=pass_body(run, 1)).json()["request_id"] for _ in range(3)}
            ids |= {http.post("/forward_backward", content=pass_body(run, 3)).json()["request_id"]}
            assert len(ids) == 2
            assert http.post("/optim_step", json=step).status_code == 429
            neighbour = server.trainer("tml-two").optim_step(tinker.AdamParams())
        neighbour.result(WAIT)
        for request_id in ids:
            assert http.post("/retrieve_future", json={"request_id": request_id}).status_code == 200
        assert "in order" in http.post("/forward_backward", content=pass_body(run, 2)).text
        for _ in range(2):
            answer = http.post(
                "/retrieve_future", json={"request_id": http.post("/optim_step", json=step).json()["request_id"]}
            )
            assert json.loads(answer.text)["metrics"]["examples:sum"] == 2


def test_a_finished_sessions_samples_are_dropped(server):
    http = server.http("tml-leaver")
    session = http.post("/create_session", json={}).json()["session_id"]
    opening = {"session_id": session, "sampling_session_seq_id": 0, "base_model": server.model}
    draw = {"prompt": {"chunks": [{"tokens": [1]}]}, "sampling_params": {"stop": []}, "num_samples": 1024, "seq_id": 0}
    draw["sampling_session_id"] = http.post("/create_sampling_session", json=opening).json()["sampling_session_id"]
    with paused(server.engine()):
        future = http.post("/asample", json=draw).json()["request_id"]
        http.post(f"/sessions/{session}/finish")
    assert http.post("/retrieve_future", json={"request_id": future}).json()["error"] == "its session finished"
    assert http.post("/session_heartbeat", json={"session_id": session}).status_code == 410
    assert http.post("/asample", json=draw | {"seq_id": 1}).status_code == 410
