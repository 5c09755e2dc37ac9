"""Training, through the SDK."""

import numpy as np
import pytest
import tinker
import tiny
import torch
from serving import WAIT, datum, logprobs_of, sample, score, train

BATCH = tiny.sequences(20, 31)
LINEAR = tinker.AdamParams(learning_rate=1e4, beta1=0, beta2=0, eps=1e8)  # a step is -1e-4 times the gradient


def stepped(server, trainer, folder):
    trainer.optim_step(LINEAR).result(WAIT)
    return {name: each for name, each in server.download(trainer, folder).items() if "lora_B" in name}


def test_a_trained_adapter_downloads_and_gives_the_same_logprobs_in_peft(server, tmp_path):
    trainer = server.trainer()
    losses = [train(trainer, BATCH).metrics["loss:sum"] for _ in range(3)]
    assert losses[2] < losses[0] - 10
    server.download(trainer, tmp_path / "adapter")
    reference = tiny.stock(server.model, tmp_path / "adapter")
    expected = torch.cat([tiny.next_logprobs(reference, each) for each in BATCH]).detach()
    np.testing.assert_allclose(score(trainer, BATCH), expected, atol=1e-4)


def test_a_custom_loss_has_the_gradient_that_torch_gives_it(server, tmp_path):
    def loss(data, logprobs):
        return (logprobs[0].mean() - logprobs[1].mean()).sigmoid() + (logprobs[0] ** 2).sum(), {"own": 1.0}

    trainer = server.trainer()
    server.download(trainer, tmp_path / "before")
    output = trainer.forward_backward_custom([*map(datum, BATCH)], loss).result(WAIT)
    reference = tiny.stock(server.model, tmp_path / "before")
    (expected := loss(None, [tiny.next_logprobs(reference, each) for each in BATCH])[0]).backward()
    assert output.metrics["loss:sum"] == pytest.approx(expected.item(), rel=1e-5)
    steps = {n.replace(".default", ""): -1e-4 * p.grad for n, p in reference.named_parameters() if "lora_B" in n}
    tiny.assert_close(stepped(server, trainer, tmp_path / "after"), steps)


def test_gradients_add_up_over_calls_and_a_forward_adds_nothing(server, tmp_path):
    whole, split = server.trainer(), server.trainer()
    whole.forward_backward([*map(datum, BATCH)], "cross_entropy")
    for tokens in BATCH:
        split.forward([datum(tokens)], "cross_entropy")
        split.forward_backward([datum(tokens)], "cross_entropy")
    tiny.assert_close(stepped(server, split, tmp_path / "split"), stepped(server, whole, tmp_path / "whole"))


def wide(tokens, weight=1.0):
    """A datum of 45 kB. The SDK sends 25 of them as three requests, each under half of the server's limit."""
    targets = np.tile(np.array(tokens[1:])[:, None], 200)
    return datum(tokens, target_tokens=targets, weights=np.full(targets.shape, weight, np.float32))


def test_a_batch_that_the_sdk_splits_comes_back_in_order(server):
    trainer, batch, before = server.trainer(), tiny.sequences(*[20] * 25), server.metrics()
    output = trainer.forward_backward([*map(wide, batch)], "cross_entropy").result(WAIT)
    assert (server.metrics() - before)["tx_requests_total", server.model, "forward_backward", "ok"] == 3
    np.testing.assert_allclose(logprobs_of(output)[-19:, 0], score(trainer, batch[-1:]), atol=1e-4)
    assert output.metrics["loss:sum"] == pytest.approx(-logprobs_of(output).sum(), rel=1e-5)
    assert trainer.optim_step(LINEAR).result(WAIT).metrics["examples:sum"] == 25


@pytest.mark.parametrize("place", [0, 12, -1], ids=["first part", "second part", "last part"])
@pytest.mark.parametrize("fault", ["token id", "not finite"])
def test_a_split_call_that_fails_partway_leaves_none_of_its_gradient(fault, place, server):
    trainer, data = server.trainer(), [*map(wide, tiny.sequences(*[20] * 25))]
    data[place] = wide([260] * 20) if fault == "token id" else wide(BATCH[0], 3e38)
    failing, step = trainer.forward_backward(data, "cross_entropy"), trainer.optim_step(LINEAR)
    with pytest.raises(tinker.TinkerError, match=f"{fault}|split this call"):
        failing.result(WAIT)
    assert step.result(WAIT).metrics == {"examples:sum": 0, "grad_norm:mean": 0}
    trainer.forward_backward([*map(datum, BATCH)], "cross_entropy")
    assert trainer.optim_step(LINEAR).result(WAIT).metrics["examples:sum"] == 2


def test_several_targets_a_token_dense_or_sparse(server):
    tokens, targets, weights = BATCH[0], torch.zeros(19, 3, dtype=torch.int64), torch.zeros(19, 3)
    targets[4], weights[4] = torch.tensor([7, 8, 9]), torch.tensor([0.5, -1, 2])
    sparse, dense = datum(tokens, target_tokens=targets, weights=weights), datum(BATCH[1])
    assert sparse.loss_fn_inputs["weights"].sparse_crow_indices is not None
    output = server.trainer().forward_backward([sparse, dense], "cross_entropy").result(WAIT)
    expected = tiny.all_logprobs(tiny.stock(server.model), tokens[:-1]).gather(1, targets).detach()
    wide, plain = (each["logprobs"].to_numpy() for each in output.loss_fn_outputs)
    np.testing.assert_allclose(wide, expected, atol=1e-4)
    assert output.metrics["loss:sum"] == pytest.approx(-(weights * expected).sum().item() - plain.sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "config", "per_token"),
    [
        ("importance_sampling", None, lambda p: -2 + 0 * p),
        ("ppo", {"clip_high_threshold": 1.5}, lambda p: -1.5 + 0 * p),
        ("gspo", None, lambda p: -1.2 + 0 * p),
        ("cispo", {"clip_high_threshold": 1.1}, lambda p: -1.1 * p),
        ("dro", {"beta": 2.0}, lambda p: -p + np.log(2) ** 2),
    ],
)
def test_each_loss_at_a_ratio_of_two(loss, config, per_token, server):
    trainer, ones = server.trainer(), np.ones(19, np.float32)
    p = score(trainer, BATCH[:1])
    inputs = {"logprobs": p - np.float32(np.log(2)), "advantages": ones}
    inputs |= {"sequence_ratio_mask": ones} if loss == "gspo" else {}
    output = trainer.forward_backward([datum(BATCH[0], **inputs)], loss, config).result(WAIT)
    assert output.metrics["loss:sum"] == pytest.approx(per_token(p).sum(), rel=1e-4)


def with_provenance(prompt, sequence):
    advantages = np.array([0] * (len(prompt) - 1) + [1] * len(sequence.tokens), np.float32)

    def spans(skipped, dropped):
        return [
            tinker.PromptProvenanceSpan(sequence_id=sequence.sequence_id, offset=skipped, length=len(prompt) - skipped),
            tinker.SampledProvenanceSpan(sequence_id=sequence.sequence_id, length=len(sequence.tokens) - dropped),
        ]

    return datum(prompt + sequence.tokens, advantages=advantages).with_provenance(spans(0, 1), spans(1, 0))


def test_stable_reinforce_centres_on_what_the_sampler_recorded(server, tmp_path):
    trainer, prompt = server.trainer(), BATCH[0]
    sampler = trainer.save_weights_and_get_sampling_client(record_stability_info=True).result(WAIT)
    (sequence,) = sample(sampler, prompt, top_k=5, temperature=0.5).sequences
    server.download(trainer, tmp_path / "before")
    trainer.forward_backward([with_provenance(prompt, sequence)], "stable_reinforce").result(WAIT)

    reference = tiny.stock(server.model, tmp_path / "before")
    p = tiny.all_logprobs(reference, prompt + sequence.tokens[:-1])[len(prompt) - 1 :]
    best = p.topk(5).values
    (p[range(6), sequence.tokens].sum() - ((best / 0.5).softmax(1).detach() * best).sum()).backward()
    steps = {n.replace(".default", ""): 1e-4 * w.grad for n, w in reference.named_parameters() if "lora_B" in n}
    tiny.assert_close(stepped(server, trainer, tmp_path / "after"), steps, 1e-3)

    unrecorded = sample(trainer.save_weights_and_get_sampling_client().result(WAIT), prompt).sequences[0]
    for client, used in [(trainer, unrecorded), (server.trainer("tml-two"), sequence)]:
        with pytest.raises(tinker.BadRequestError, match="record_stability_info"):
            client.forward_backward([with_provenance(prompt, used)], "stable_reinforce").result(WAIT)


ONES = np.ones(19, np.float32)
REFUSED = {
    "token id 260": (datum([260, 1]), "cross_entropy", None),
    "token id -1": (datum([1, -1]), "cross_entropy", None),
    "weights holds NaN": (datum(BATCH[0], weights=ONES * np.nan), "cross_entropy", None),
    "not finite": (datum(BATCH[0], logprobs=ONES * -1e4, advantages=ONES), "importance_sampling", None),
    "max_sequence_length is 512": (datum([1] * 600), "cross_entropy", None),
    "max_request_bytes": (datum([1] * 100_000), "cross_entropy", None),
    r"weights has the shape \(18,\)": (datum(BATCH[0], weights=ONES[1:]), "cross_entropy", None),
    "needs the input 'logprobs'": (datum(BATCH[0], advantages=ONES), "ppo", None),
    "no input 'mask'": (datum(BATCH[0], weights=ONES, mask=ONES), "cross_entropy", None),
    "no setting 'beta'": (datum(BATCH[0]), "cross_entropy", {"beta": 1.0}),
    "'custom' is not offered": (datum(BATCH[0]), "custom", None),
    "may have 1024 targets": (
        datum([1, 2], target_tokens=torch.zeros(1, 2000).long(), weights=torch.zeros(1, 2000)),
        "cross_entropy",
        None,
    ),
    "provenance": (datum(BATCH[0], advantages=ONES), "stable_reinforce", None),
}


def test_a_bad_request_fails_alone(server, tmp_path):
    careless, neighbour, single = server.trainer(), server.trainer("tml-two"), server.trainer()
    pending = []
    for message, (bad, loss, config) in REFUSED.items():
        pending.append((message, careless.forward_backward([bad], loss, config)))
        pending.append((None, neighbour.forward([*map(datum, BATCH)], "cross_entropy")))
    careless.forward_backward([*map(datum, BATCH)], "cross_entropy")
    pending.append(("token id 260", careless.forward_backward([datum(BATCH[0]), datum([260, 1])], "cross_entropy")))
    expected = logprobs_of(single.forward_backward([*map(datum, BATCH)], "cross_entropy").result(WAIT))
    for message, future in pending:
        if message is None:
            np.testing.assert_allclose(logprobs_of(future.result(WAIT)), expected, atol=1e-4)
        else:
            with pytest.raises(tinker.TinkerError, match=message.replace("'", ".*")):
                future.result(WAIT)
    tiny.assert_close(stepped(server, careless, tmp_path / "careless"), stepped(server, single, tmp_path / "single"))


def test_a_step_that_overflows_leaves_the_weights(server):
    trainer = server.trainer()
    train(trainer, BATCH)
    before = score(trainer, BATCH)
    trainer.forward_backward([datum(BATCH[0])], "cross_entropy")
    with pytest.raises(tinker.RequestFailedError, match="not finite"):
        trainer.optim_step(tinker.AdamParams(learning_rate=1e30, weight_decay=1e30)).result(WAIT)
    assert trainer.optim_step(LINEAR).result(WAIT).metrics["examples:sum"] == 0
    np.testing.assert_array_equal(score(trainer, BATCH), before)


def test_more_runs_than_places_keep_their_gradients_on_disk(server, tmp_path):
    single, crowd = server.trainer(), [server.trainer(f"tml-{at}" if at else "tml-one", seed=at) for at in range(8)]
    for group in ([single], crowd):
        for tokens in BATCH:
            for future in [trainer.forward_backward([datum(tokens)], "cross_entropy") for trainer in group]:
                future.result(WAIT)
    tiny.assert_close(stepped(server, crowd[0], tmp_path / "crowd"), stepped(server, single, tmp_path / "single"))


def test_a_small_request_does_not_wait_for_another_tenants_backlog(server):
    heavy, light = server.trainer("tml-heavy"), server.trainer("tml-light")
    score(light, BATCH)
    backlog = heavy.forward([datum(tiny.sequences(65)[0])] * 2000, "cross_entropy")
    score(light, BATCH)
    assert not backlog.future().done()
    assert len(backlog.result(WAIT).loss_fn_outputs) == 2000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(rank=17), "max_lora_rank"),
        (dict(base_model="another"), "this server runs"),
        (dict(optimizer=tinker.types.DimuonOptimizerConfig()), "dimuon"),
    ],
)
def test_a_run_that_is_not_offered_is_refused_by_name(options, message, server):
    with pytest.raises(tinker.BadRequestError, match=message):
        server.client().create_lora_training_client(**{"base_model": server.model, "rank": 4, **options}).result(WAIT)
