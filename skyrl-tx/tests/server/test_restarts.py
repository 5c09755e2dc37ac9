import shutil
import sqlite3

import numpy as np
import pytest
import tinker
import tiny
from serving import WAIT, Server, datum, has_ended, sample, score, train, until

BATCHES = [tiny.sequences(*[60] * 40, seed=seed) for seed in range(8)]
ADAM = tinker.AdamParams(learning_rate=1e-2)


def course(trainers, moment=lambda name: None):
    """Four steps of two passes, for each trainer. `moment` is called between a step's parts."""
    for step in range(4):
        for trainer in trainers:
            trainer.forward_backward([*map(datum, BATCHES[2 * step])], "cross_entropy").result(WAIT)
        moment((step, "a gradient is only in memory"))
        seconds = [each.forward_backward([*map(datum, BATCHES[2 * step + 1])], "cross_entropy") for each in trainers]
        steps = [each.optim_step(ADAM) for each in trainers]
        moment((step, "requests are on their way"))
        seconds[0].result(WAIT)
        moment((step, "the step is under way"))
        assert [each.result(WAIT).metrics["examples:sum"] for each in steps] == [80] * len(trainers)


@pytest.mark.slow
def test_clients_of_two_base_models_carry_on_through_kills_to_the_weights_of_unbroken_runs(
    llama, folder_of, tmp_path, database_env
):
    models = [llama, folder_of("qwen3_5")]
    with Server(llama, tmp_path / "state", others=models[1:], env=database_env) as server:
        course(unbroken := [server.trainer(model=model) for model in models])
        samplers = [each.save_weights_and_get_sampling_client().result(WAIT) for each in unbroken]

        def draw():
            return [each.tokens for sampler in samplers for each in sample(sampler, [1, 2], 2).sequences]

        drawn = draw()

        def kill_engine():
            until(lambda: server.http().get("/healthz").status_code == 200)
            server.engine().kill()

        def kill_all():
            server.kill()
            server.start()

        def kill_api():
            engine = server.engine()
            server.process.kill()
            until(lambda: has_ended(engine))
            server.process.wait()
            server.start()

        kills = {
            (0, "a gradient is only in memory"): kill_engine,
            (1, "a gradient is only in memory"): kill_all,
            (2, "requests are on their way"): kill_api,
            (2, "the step is under way"): kill_engine,
            (3, "the step is under way"): kill_all,
        }
        course(
            broken := [server.trainer(model=model) for model in models], lambda name: kills.pop(name, lambda: None)()
        )
        assert not kills
        for at, pair in enumerate(zip(broken, unbroken, strict=True)):
            tiny.assert_close(*(server.download(each, tmp_path / f"{at}{side}") for side, each in enumerate(pair)), 0)
        assert draw() == drawn
        assert len(list((server.state_dir / "live").iterdir())) == 4


def test_a_request_that_keeps_killing_the_engine_fails_and_the_rest_go_on(llama, folder_of, tmp_path):
    with Server(llama, tmp_path / "state", others=[folder_of("qwen3_5")]) as server:
        trainer, batch = server.trainer(model=folder_of("qwen3_5")), BATCHES[0][:2]
        before = score(trainer, batch)
        sampler = server.client("tml-two").create_sampling_client(base_model=server.model).result(WAIT)
        endless = sampler.sample(tinker.ModelInput.from_ints([1]), 1024, tinker.SamplingParams(stop=[]))
        for _ in range(3):
            until(lambda: server.http().get("/healthz").status_code == 200)
            engine = server.engine()
            spent = sum(engine.cpu_times()[:2])
            until(lambda: sum(engine.cpu_times()[:2]) > spent + 0.5)  # noqa: B023
            engine.kill()
            until(lambda: server.http().get("/healthz").status_code == 503)
        with pytest.raises(tinker.RequestFailedError, match="died 3 times"):
            endless.result(WAIT)
        np.testing.assert_array_equal(score(trainer, batch), before)
        assert server.metrics()["tx_engine_restarts_total",] == 3


def test_a_step_that_cannot_be_written_fails_and_can_be_sent_again(server, tmp_path):
    trainer, single, live, batch = server.trainer(), server.trainer(), server.state_dir / "live", BATCHES[0][:2]
    for each in (single, single, trainer):
        train(each, batch)
    trainer.forward_backward([*map(datum, batch)], "cross_entropy").result(WAIT)
    shutil.move(live, tmp_path / "away")
    live.touch()
    try:
        with pytest.raises(tinker.RequestFailedError, match="could not run optim_step"):
            trainer.optim_step(ADAM).result(WAIT)
    finally:
        live.unlink()
        shutil.move(tmp_path / "away", live)
    trainer.optim_step(tinker.AdamParams(learning_rate=1e-2, eps=1e-6)).result(WAIT)
    np.testing.assert_array_equal(score(trainer, batch), score(single, batch))
    with sqlite3.connect(server.state_dir / "tx.db") as database:
        assert database.execute(
            "SELECT count(tensors) FROM request WHERE owner = ?", [trainer.model_id]
        ).fetchone() == (0,)
