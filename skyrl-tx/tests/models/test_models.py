import functools
import itertools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiers import slow_except
from tx.error import TxError
from tx.layers.linear import Routing
from tx.layers.products import group_sizes, grouped_project, ragged_project
from tx.models.architecture import open_model
from tx.models.decoder import Places
from tx.models.loading import load_model
from tx.models.slots import Slots
from tx.settings import ComputeSettings

MESHES = {
    "one device": {},
    "2 x 2": dict(tensor_parallel_size=2, data_parallel_size=2),
    "1 x 4": dict(tensor_parallel_size=4, shard_attention_heads=False),
}


def logits_of(model, rows, adapters=(), owners=None):
    """A sequence a row; `owners` are their slots."""
    rows, slots = np.array(rows, np.int32), Slots(model, adapters)
    positions = np.tile(np.arange(rows.shape[1], dtype=np.int32), (len(rows), 1))
    owned = np.zeros_like(rows) + np.array(owners or [0], np.int32)[:, None]
    hidden = model.run(model.embed(rows, split=True), slots.layers, Places(positions, owned, slots.scales))
    return np.asarray(model.logits(hidden, slots.head, Routing(owned.ravel(), slots.scales))).reshape(*rows.shape, -1)


@pytest.mark.parametrize(
    ("family", "mesh"),
    slow_except(
        itertools.product(tiny.CONFIGS, MESHES),
        *itertools.product(tiny.CONFIGS, ["one device"]),
        ("qwen3_5_moe", "2 x 2"),
        ("llama", "1 x 4"),
    ),
)
def test_logits_match_transformers(family, mesh, model_of, folder_of):
    model, rows = model_of(family, **MESHES[mesh]), tiny.sequences(64, 64)
    expected = tiny.stock(folder_of(family))(torch.tensor(rows)).logits.detach()
    np.testing.assert_allclose(logits_of(model, rows), expected, atol=1e-4, rtol=0)
    shards = model.layers[0].mlp.up.weight[...].addressable_shards
    assert len(shards) == (4 if MESHES[mesh] else 1)
    assert shards[0].data.size * model.devices.shards == model.layers[0].mlp.up.weight[...].size


@pytest.mark.parametrize("family", slow_except(tiny.CONFIGS, "llama", "qwen3_moe", "qwen3_5"))
def test_each_row_of_a_batch_has_its_own_adapter_as_in_peft(family, model_of, tmp_path):
    model, rows = model_of(family), tiny.sequences(64, 64, 64, 64)
    adapters = [
        tiny.trained_adapter(model.architecture, 3),
        tiny.trained_adapter(model.architecture, 16, seed=1, train_mlp=False),
        tiny.trained_adapter(model.architecture, 8, seed=2, train_attn=False, train_unembed=False),
    ]
    references = [tiny.stock(model.architecture.folder)]
    references += [tiny.in_peft(model.architecture, each, tmp_path / str(at)) for at, each in enumerate(adapters)]
    for ours, reference, row in zip(logits_of(model, rows, adapters, [0, 1, 2, 3]), references, rows, strict=True):
        np.testing.assert_allclose(ours, reference(torch.tensor([row])).logits[0].detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("saving", [dict(max_shard_size="20KB"), dict(save_original_format=False)])
def test_a_mixture_with_a_dense_layer_loads_sharded_or_fused(saving, tmp_path):
    config = tiny.CONFIGS["qwen3_moe"]()
    config.mlp_only_layers, config.norm_topk_prob = [0], False
    folder, rows = tiny.save_model(tmp_path, config, **saving), tiny.sequences(64, 64)
    ours = logits_of(load_model(open_model(str(folder)), ComputeSettings()), rows)
    np.testing.assert_allclose(ours, tiny.stock(folder)(torch.tensor(rows)).logits.detach(), atol=1e-4, rtol=0)


def test_a_hybrid_saved_without_its_wrapper_loads(tmp_path):
    config, rows = tiny.CONFIGS["qwen3_5_moe"]().text_config, tiny.sequences(64, 64)
    ours = logits_of(load_model(open_model(str(tiny.save_model(tmp_path, config))), ComputeSettings()), rows)
    np.testing.assert_allclose(ours, tiny.stock(tmp_path)(torch.tensor(rows)).logits.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_bfloat16_is_near_float32(family, model_of):
    rows = tiny.sequences(64, 64)
    gap = np.abs(logits_of(model_of(family, dtype="bfloat16"), rows) - logits_of(model_of(family), rows))
    assert 1e-4 < gap.mean() < 0.05


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mistral"}, "mistral"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
    ],
)
def test_what_would_not_be_exact_is_refused_by_name(change, named, llama, tmp_path):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((llama / "config.json").read_text()) | change))
    with pytest.raises(TxError, match=named):
        open_model(str(tmp_path))


@pytest.mark.parametrize(("size", "named"), [(4, "2 KV heads"), (8, "need 8 devices")])
def test_a_mesh_that_does_not_fit_is_refused(size, named, model_of):
    with pytest.raises(TxError, match=named):
        model_of("llama", tensor_parallel_size=size)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(product, x, weights, keys, cotangent):
    def dense(x, weights):
        return jnp.einsum("ti,goi,tg->to", x, weights, keys[:, None] == jnp.arange(4))

    def grouped(x, weights):
        return product(x, weights, group_sizes(keys, 4))

    return [(y, *pull(cotangent)) for y, pull in (jax.vjp(each, x, weights) for each in (grouped, dense))]


@pytest.mark.parametrize(
    ("product", "rows"), [*((grouped_project, rows) for rows in (5, 32, 43, 90)), (ragged_project, 43)]
)
@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.integers(0, 3), min_size=90, max_size=90))
def test_the_grouped_product_is_the_dense_one(product, rows, keys):
    x, weights, cotangent = (np.random.default_rng(0).normal(size=shape) for shape in [(rows, 5), (4, 3, 5), (rows, 3)])
    for ours, theirs in zip(*with_gradients(product, x, weights, np.sort(keys[:rows]), cotangent), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
