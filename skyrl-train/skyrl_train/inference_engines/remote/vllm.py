"""The client of a vLLM server."""

import base64
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from skyrl_gym.pictures import picture_spans
from skyrl_gym.rollout import SamplingParams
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
from skyrl_train.inference_engines.traces import decode_routes
from skyrl_train.packing import TokenSequence
from skyrl_train.weight_sync.base import Files, Message
from skyrl_train.weight_sync.check import Held
from skyrl_train.weight_sync.handles import rebuild_arguments

_SCORING = {"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False}


class VllmClient(Client):
    """Talks to a vLLM server.

    For an update, requests in flight give back their KV, and compute it again with the new weights.
    """

    owner = "vllm"

    def __init__(self, url: str, key: str | None, terms: Terms) -> None:
        super().__init__(url, key, terms)
        self._asleep = self._streaming = self._opens_handles = False

    async def _model_name(self, listed: dict[str, Any]) -> str:
        try:
            await self._server.get("/weight_info", self._terms.health_timeout)
        except Refusal as error:
            raise Refusal(f"{error}; start it with VLLM_SERVER_DEV_MODE=1") from error
        return await super()._model_name(listed)

    async def _generate(self, prompt_ids: list[int], params: SamplingParams) -> Part:
        sampling = {
            "max_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k or 0,
            "stop": list(params.stop),
            "stop_token_ids": list(params.stop_token_ids),
            "ignore_eos": True,
            "skip_special_tokens": False,  # a stop string may hold one
            "seed": params.seed,
            "logprobs": 0,
        }
        if self._terms.traces.support and params.temperature == 0:  # which a server that sends masks refuses
            sampling |= {"temperature": 1, "top_k": 1}
        asked = {
            **self._prompt(prompt_ids),
            "sampling_params": sampling,
            "model": ADAPTER if self._terms.adapter else None,
        }
        reply = await self._server.post("/inference/v1/generate", asked, None)
        if "content_parts" in asked:
            check_prompt_length(reply["usage"]["prompt_tokens"], prompt_ids)
        (choice,) = reply["choices"]
        ids, ending = choice["token_ids"] or [], choice["finish_reason"]
        if ending not in ("stop", "length", "abort"):
            raise EngineFault(f"ended a reply with the reason {ending!r}")
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]] if ids else []
        versions = versions_of(choice["weight_versions"] if ids else (), len(ids))
        cached = ((reply.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        computed = len(prompt_ids) - cached + len(ids) - 1 if ids else 0
        routes = decode_routes(choice["routed_experts"]) if choice.get("routed_experts") else None
        support = choice.get("sampling_mask")
        return Part(ids, logprobs, versions, ending == "stop", computed, ending == "length", support, routes)

    async def _score(self, path: TokenSequence, temperature: float) -> list[float]:
        asked = {**self._prompt(path.ids[: path.targets[-1] + 1]), "sampling_params": _SCORING}
        found = (await self._server.post("/inference/v1/generate", asked, None))["prompt_logprobs"]
        return [found[at][str(path.ids[at])]["logprob"] for at in path.targets]

    def _prompt(self, ids: Sequence[int]) -> dict[str, Any]:
        parts = [{"type": "image_url", "url": token.picture.corrected_url} for _, token in picture_spans(ids)]
        if not parts or self._terms.pictures is None:
            return {"token_ids": ids}
        return {"token_ids": self._terms.pictures.unexpanded(ids), "content_parts": parts}

    async def sleep(self) -> None:
        if not self._asleep:
            # Level 2 forgets the weights, which an adapter does not bring back.
            await self._control(f"/sleep?level={1 if self._terms.adapter else 2}")
            self._asleep = True

    async def reset_prefix_cache(self) -> None:
        await self._control("/reset_prefix_cache")

    async def begin_update(self) -> None:
        self._streaming = False
        if self._asleep:
            await self._control("/wake_up?tags=weights")
        else:
            await self._control("/pause?mode=keep&clear_cache=true")

    async def load_files(self, kind: Files, folder: Path) -> None:
        if kind == "adapter":
            adapter = {"lora_name": ADAPTER, "lora_path": str(folder), "load_inplace": True}
            await self._control("/v1/load_lora_adapter", adapter)
        else:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            await self._control("/collective_rpc", reload)

    async def join(self, group: Message) -> None:
        ranks = {"nccl_unique_id_b64": group["id"], "rank_offset": 1, "world_size": group["size"]}
        await self._control("/init_weight_transfer_engine", {"init_info": ranks})

    async def leave(self, group: Message) -> None:
        await self._control("/shutdown_weight_transfer_engine")

    async def receive(self, group: Message, bucket: Message) -> None:
        await self._stream(bucket, {})

    async def open_handles(self, bucket: Message, shared: Sequence[Message]) -> None:
        if not self._opens_handles:
            await self._control("/init_weight_transfer_engine", {"init_info": {}})
            self._opens_handles = True
        by_gpu = {own["gpu"]: rebuild_arguments(bucket, own, rank) for rank, own in enumerate(shared)}
        handles = [dict(zip(by_gpu, each, strict=True)) for each in zip(*by_gpu.values(), strict=True)]
        await self._stream(bucket, {"ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode()})

    async def finish_update(self, version: int) -> None:
        if self._streaming:
            self._streaming = False
            await self._control("/finish_weight_update", {})
        await self._control("/update_weight_version", {"new_version": str(version)})
        if self._asleep:
            await self._control("/wake_up")
            self._asleep = False
        await self._control("/resume")

    async def _held_weights(self) -> Held:
        digests = (await self._control("/weight_checker", {"action": "checksum"}))["checksums"]
        return joined_by_name((key.rpartition(":")[2], digests[key]) for key in sorted(digests))  # after its rank

    async def _stream(self, bucket: Message, more: Message) -> None:
        if not self._streaming:
            await self._control("/start_weight_update")
            self._streaming = True
        tensors = {"names": bucket["names"], "dtype_names": bucket["dtypes"], "shapes": bucket["shapes"]}
        await self._control("/update_weights", {"update_info": tensors | more})
