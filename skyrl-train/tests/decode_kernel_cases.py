"""Compares the decoding kernel with attention's definition. With TRITON_INTERPRET=1 it runs on the CPU."""

import os

import torch

from skyrl_train.inference_engines.native.decode_kernel import launch

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
LENGTHS = [1, 64, 65, 200]
CASES = [  # type, heads, key heads, their size, parts, window, cap, tolerance
    (torch.float32, 4, 2, 128, 1, 2**30, 0.0, 1e-5),
    (torch.float32, 3, 3, 8, 3, 2**30, 0.0, 1e-5),
    (torch.float32, 18, 1, 40, 2, 70, 2.0, 1e-5),
    (torch.float16, 4, 2, 64, 2, 2**30, 0.0, 2e-3),  # the interpreter has no bfloat16
]

torch.manual_seed(0)
for dtype, heads, kv_heads, dim, parts, window, cap, tolerance in CASES:
    cache = torch.full((400, 2, kv_heads, dim), torch.nan, dtype=dtype)  # as slots that were never written may be
    sequences = [1 + torch.randperm(399)[:length] for length in LENGTHS]
    slots = torch.cat(sequences)
    cache[slots] = torch.randn(len(slots), 2, kv_heads, dim).to(dtype)
    query = torch.randn(len(LENGTHS), heads + 2, dim).to(DEVICE, dtype)[:, :heads]  # a view, as the decoder gives
    table = (part.to(DEVICE, torch.int32) for part in (slots, torch.tensor([0, *LENGTHS]).cumsum(0)))
    outs, lses = (part.cpu().double() for part in launch(query, cache.to(DEVICE), *table, parts, window, cap))
    for row, own in enumerate(sequences):
        key, value = cache[own[-window:]].double().repeat_interleave(heads // kv_heads, 2).unbind(1)
        scores = torch.einsum("hd,shd->hs", query[row].cpu().double(), key) / dim**0.5
        scores = cap * torch.tanh(scores / cap) if cap else scores
        found = (outs[row] * lses[row].softmax(0)[..., None]).sum(0), lses[row].logsumexp(0)
        expected = torch.einsum("hs,shd->hd", scores.softmax(-1), value), scores.logsumexp(-1)
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
print(f"{len(CASES)} cases agree")
