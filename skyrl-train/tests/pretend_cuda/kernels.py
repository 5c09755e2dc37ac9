"""Stand-ins for the fused kernels that only a real GPU can run, computed from their definitions."""

import itertools

import torch

from pretend_cuda.tensor import CudaTensor


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise RuntimeError("the numbers of query and key heads differ, and enable_gqa is not set")
    assert not dropout_p
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (part.to(torch.get_autocast_dtype("cuda")) for part in (query, key, value))
    if attn_mask is None:
        attn_mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device)
        attn_mask = attn_mask.tril() if is_causal else attn_mask
    return _Attention.apply(query, key, value, attn_mask.held, scale or query.shape[-1] ** -0.5)


def flex_attention(query, key, value, block_mask, scale, enable_gqa):
    if query.shape[-1] < 16:
        raise NotImplementedError("NYI: embedding dimension of the query, key, and value must be at least 16")
    if block_mask.kv_indices.device != query.device:
        raise RuntimeError("Expect q/k/v and block_mask to be on the same device")
    sees = torch.empty(query.shape[2], key.shape[2], dtype=torch.bool, device="meta")
    if not query.held.is_meta:
        at, size = torch.arange(query.shape[2], device=query.device), block_mask.BLOCK_SIZE[0]
        partly = _blocks(block_mask.kv_num_blocks, block_mask.kv_indices, size)
        wholly = _blocks(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, size)
        sees = wholly | partly & block_mask.mask_mod(None, None, at[:, None], at[None]).held
    return _Attention.apply(query, key, value, sees, scale)


def varlen_attn(query, key, value, query_bounds, key_bounds, longest_query, longest_key, *, scale, window_size):
    assert window_size == (-1, 0) and query_bounds.dtype == torch.int32 and query_bounds.is_cuda
    sees = torch.block_diag(*(torch.ones(b - a, b - a) for a, b in itertools.pairwise(query_bounds.tolist())))
    heads_first = (part.transpose(0, 1)[None] for part in (query, key, value))
    return _Attention.apply(*heads_first, sees.tril().bool(), scale)[0].transpose(0, 1)


def attend_in_parts(query, cache, slots, bounds, parts, window, cap):
    """On the host's tensors. The first part gets all of a sequence."""
    outs, lses = torch.zeros(len(query), parts, *query.shape[1:]), torch.full(
        (len(query), parts, query.shape[1]), -1e30
    )
    for row, (start, end) in enumerate(itertools.pairwise(bounds.tolist())):
        seen = cache[slots[max(start, end - window) : end]].float()
        key, value = seen.repeat_interleave(query.shape[1] // cache.shape[2], 2).permute(1, 2, 0, 3)
        scores = query[row, :, None].float() @ key.mT * query.shape[2] ** -0.5
        scores = cap * torch.tanh(scores / cap) if cap else scores
        shares = scores.softmax(-1).to(cache.dtype).float()  # the kernel rounds them too, for its second product
        outs[row, 0], lses[row, 0] = (shares @ value)[:, 0], scores.logsumexp(-1)[:, 0]
    return outs, lses


def rms_norm(x, shape, weight, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


class _Attention(torch.autograd.Function):
    """On the device it keeps what flash attention and FlexAttention keep: the inputs, the output and a number a row."""

    @staticmethod
    def forward(ctx, query, key, value, sees, scale):
        if not query.dtype == key.dtype == value.dtype:
            raise RuntimeError("Expected query, key, and value to have the same dtype")
        out = CudaTensor(_attend(query.held, key.held, value.held, sees, scale))
        ctx.save_for_backward(query, key, value, out, query.new_empty(query.shape[:-1], dtype=torch.float32))
        ctx.sees, ctx.scale = sees, scale
        return out

    @staticmethod
    def backward(ctx, grad):
        inputs = [part.held.detach().requires_grad_() for part in ctx.saved_tensors[:3]]
        with torch.enable_grad():
            grads = torch.autograd.grad(_attend(*inputs, ctx.sees, ctx.scale), inputs, grad.held)
        return *map(CudaTensor, grads), None, None


def _attend(query, key, value, sees, scale):
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1).float() for part in (key, value))
    scores = query.float() @ key.mT * scale
    scores = scores + sees if sees.is_floating_point() else scores.masked_fill(~sees, -torch.inf)
    return (scores.softmax(-1) @ value).to(query.dtype)


def _blocks(counts, indices, size):
    """By query and key: whether their block is listed."""
    counts, indices = counts.held[0, 0], indices.held[0, 0].long()
    listed = torch.zeros_like(indices).scatter_add_(
        1, indices, (torch.arange(indices.shape[1]) < counts[:, None]).long()
    )
    return listed.bool().repeat_interleave(size, 0).repeat_interleave(size, 1)
