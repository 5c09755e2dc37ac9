"""The client of an SGLang server."""

import asyncio
import base64
import contextlib
import pickle
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from skyrl_gym.pictures import picture_spans
from skyrl_gym.rollout import SamplingParams
from skyrl_train.error import Error
from skyrl_train.inference_engines.remote.client import (
    ADAPTER,
    Client,
    EngineFault,
    Part,
    Refusal,
    Terms,
    check_prompt_length,
    joined_by_name,
    versions_of,
)
from skyrl_train.packing import TokenSequence
from skyrl_train.weight_sync.base import Files, Message
from skyrl_train.weight_sync.check import Held
from skyrl_train.weight_sync.handles import rebuild_arguments

ABORT_SECONDS = 2.0
RESERVED_TOKENS = 6  # of its context or its KV cache, whichever is smaller: it refuses a prompt that reaches them


class SglangClient(Client):
    """Talks to an SGLang server.

    For an update, requests in flight give back their KV, and compute it again with the new weights.
    """

    owner = "sglang"
    health_path = "/model_info"  # /health and /ready fail while it is paused, as a killed run may have left it

    def __init__(self, url: str, key: str | None, terms: Terms) -> None:
        super().__init__(url, key, terms)
        self._asleep = self._streaming = False

    async def check(self) -> None:
        await super().check()
        about = await self._server.get("/server_info", self._terms.health_timeout)
        self.context = min(self._terms.context, about["max_req_input_len"])

    async def _model_name(self, listed: dict[str, Any]) -> str:
        # An update from disk renames the model after its folder.
        return (await self._server.get("/model_info", self._terms.health_timeout))["tokenizer_path"]

    async def _generate(self, prompt_ids: list[int], params: SamplingParams) -> Part:
        sampling = {
            "max_new_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k or -1,
            "stop": list(params.stop),
            "stop_token_ids": list(params.stop_token_ids),
            "ignore_eos": not params.stop_token_ids,
            "sampling_seed": None if params.seed is None else params.seed % 2**31,
        }
        asked = {"rid": uuid.uuid4().hex, **_prompt(prompt_ids), "sampling_params": sampling, "return_logprob": True}
        traces = self._terms.traces.of(params)
        asked |= {"return_sampling_mask": traces.support, "return_routed_experts": traces.routes}
        try:
            reply = await self._server.post(
                "/generate", asked | ({"lora_path": ADAPTER} if self._terms.adapter else {}), None
            )
        except asyncio.CancelledError:  # by itself, SGLang takes seconds to notice
            with contextlib.suppress(Error):
                await self._server.post("/abort_request", {"rid": asked["rid"]}, ABORT_SECONDS)
            raise
        about = reply["meta_info"]
        if "image_data" in asked and about["finish_reason"]["type"] != "abort":
            check_prompt_length(about["prompt_tokens"], prompt_ids)
        rows, ending = about.get("output_token_logprobs") or [], about["finish_reason"]
        if ending["type"] == "abort" and ending.get("status_code"):
            raise EngineFault(f"aborted a request: {ending.get('message')}")
        ids = [row[1] for row in rows]
        # It also stops at the model's own ends, asked or not.
        stopped = ending["type"] == "stop" and (isinstance(ending["matched"], str) or ids[-1] in params.stop_token_ids)
        versions = versions_of(about["weight_versions"] if ids else (), len(ids))
        computed = len(prompt_ids) - about.get("cached_tokens", 0) + len(ids) - 1 if ids else 0
        logprobs, support, routes = [row[0] for row in rows], about.get("output_token_sampling_mask"), None
        if support:
            logprobs = about["output_token_sampling_logprobs"]
        if about.get("routed_experts"):
            routes = np.frombuffer(base64.b64decode(about["routed_experts"]), np.int32).astype(np.int16)
            routes = routes.reshape(-1, *self._terms.route_shape)
        return Part(ids, logprobs, versions, stopped, computed, ending["type"] == "length", support, routes)

    async def _score(self, path: TokenSequence, temperature: float) -> list[float]:
        first = path.targets[0] - 1  # it takes what is before this from its cache, and gives no logprob here
        asked = {**_prompt(path.ids[: path.targets[-1] + 1]), "sampling_params": {"max_new_tokens": 0}}
        reply = await self._server.post("/generate", asked | {"return_logprob": True, "logprob_start_len": first}, None)
        return [reply["meta_info"]["input_token_logprobs"][at - first][0] for at in path.targets]

    async def sleep(self) -> None:
        if not self._asleep:
            await self._control("/pause_generation", {"mode": "retract"})
            await self._control("/release_memory_occupation", {})
            self._asleep = True

    async def reset_prefix_cache(self) -> None:
        with contextlib.suppress(Refusal):  # it keeps its cache while it has requests
            await self._control("/flush_cache")

    async def begin_update(self) -> None:
        self._streaming = False
        # An adapter cannot be unloaded while a request holds it.
        await self._control("/pause_generation", {"mode": "abort" if self._terms.adapter else "retract"})
        if self._asleep:
            await self._control("/resume_memory_occupation", {"tags": ["weights"]})

    async def load_files(self, kind: Files, folder: Path) -> None:
        if kind == "adapter":
            with contextlib.suppress(Refusal):  # it has none yet
                await self._control("/unload_lora_adapter", {"lora_name": ADAPTER})
            await self._control("/load_lora_adapter", {"lora_name": ADAPTER, "lora_path": str(folder)})
        else:
            await self._control("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": False})

    async def join(self, group: Message) -> None:
        place = {"master_address": group["host"], "master_port": group["port"], "group_name": group["name"]}
        ranks = {"rank_offset": 1, "world_size": group["size"], "backend": group["backend"]}
        await self._control("/init_weights_update_group", place | ranks)

    async def leave(self, group: Message) -> None:
        await self._control("/destroy_weights_update_group", {"group_name": group["name"]})

    async def receive(self, group: Message, bucket: Message) -> None:
        await self._stream("/update_weights_from_distributed", {**bucket, "group_name": group["name"]})

    async def open_handles(self, bucket: Message, shared: Sequence[Message]) -> None:
        for_ranks = [
            [*zip(bucket["names"], map(_SharedTensor, rebuild_arguments(bucket, own, rank)), strict=True)]
            for rank, own in enumerate(shared)
        ]
        pickled = [base64.b64encode(pickle.dumps(tensors)).decode() for tensors in for_ranks]
        await self._stream("/update_weights_from_tensor", {"serialized_named_tensors": pickled})

    async def finish_update(self, version: int) -> None:
        if self._streaming:
            self._streaming = False
            await self._control("/end_weight_update", {})
        if self._asleep:
            await self._control("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
            self._asleep = False
        # With a timeout it waits for its queue to empty, which aborted requests do and retracted ones never.
        await self._control(f"/flush_cache?timeout={self._terms.sync_timeout / 2 if self._terms.adapter else 0}")
        await self._control("/update_weight_version", {"new_version": str(version), "abort_all_requests": False})
        await self._control("/continue_generation", {"torch_empty_cache": False})

    async def _held_weights(self) -> Held:
        ranks = (await self._control("/weights_checker", {"action": "checksum"}))["ranks"]
        return joined_by_name(each for rank in ranks for each in rank["checksums"].items())

    async def _stream(self, path: str, body: Message) -> None:
        if not self._streaming:
            with contextlib.suppress(Refusal):  # one that a killed run left open
                await self._control("/end_weight_update", {})
            await self._control("/begin_weight_update", {})
            self._streaming = True
        await self._control(path, {**body, "flush_cache": False})


def _prompt(ids: Sequence[int]) -> dict[str, Any]:
    """SGLang takes one placeholder for each picture, repeats it, and keeps the other ids as they are."""
    plain, pictures, end = list[int](), [], 0
    for at, token in picture_spans(ids):
        plain += [*ids[end:at], token.ids[0]]
        pictures.append(token.picture.corrected_url)
        end = at + len(token.ids)
    return {"input_ids": [*plain, *ids[end:]]} | ({"image_data": pictures} if pictures else {})


class _SharedTensor:
    """Pickles as a tensor in shared GPU memory. SGLang takes a tensor's handle only as a pickle that rebuilds it."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_cuda_tensor, self._arguments
