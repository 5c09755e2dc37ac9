"""The client of `skyrl-train inference`."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from skyrl_gym.pictures import picture_spans
from skyrl_gym.rollout import SamplingParams
from skyrl_train.inference_engines.remote.client import Client, Part
from skyrl_train.inference_engines.traces import NO_TRACES, decode_routes
from skyrl_train.packing import TokenSequence
from skyrl_train.weight_sync.base import Files, Message
from skyrl_train.weight_sync.check import Held


class NativeClient(Client):
    """Talks to a native engine's server.

    That stages an update and swaps it in between two steps, so it is never paused.
    """

    owner = "skyrl"

    async def _generate(self, prompt_ids: list[int], params: SamplingParams) -> Part:
        asked = {**_prompt(prompt_ids), "params": dataclasses.asdict(params)}
        if self._terms.traces != NO_TRACES:
            asked["traces"] = dataclasses.asdict(self._terms.traces)
        reply = await self._server.post("/generate", asked, None)
        return Part(
            *(reply["ids"], reply["logprobs"], reply["versions"]),
            stopped=reply["stop_reason"] == "stop",
            computed=reply["computed_tokens"],
            support=reply.get("support"),
            routes=decode_routes(reply["routes"]) if reply.get("routes") else None,
        )

    async def _score(self, path: TokenSequence, temperature: float) -> list[float]:
        """Asks for one run of targets at a time, so that what lies between two is prefilled and not decoded."""
        logprobs = []
        for _, run in itertools.groupby(enumerate(path.targets), lambda pair: pair[1] - pair[0]):
            targets = [at for _, at in run]
            reply_ids = [path.ids[at] for at in targets]
            asked = {**_prompt(path.ids[: targets[0]]), "reply_ids": reply_ids, "temperature": temperature}
            logprobs += (await self._server.post("/score", asked, None))["logprobs"]
        return logprobs

    async def sleep(self) -> None:
        await self._control("/sleep")

    async def reset_prefix_cache(self) -> None:
        await self._control("/reset_prefix_cache")

    async def begin_update(self) -> None:
        await self._control("/weights/begin")

    async def load_files(self, kind: Files, folder: Path) -> None:
        await self._control("/weights/files", {"kind": kind, "path": str(folder)})

    async def join(self, group: Message) -> None:
        await self._control("/weights/join", group)

    async def leave(self, group: Message) -> None:
        await self._control("/weights/leave")

    async def receive(self, group: Message, bucket: Message) -> None:
        await self._control("/weights/broadcast", bucket)

    async def open_handles(self, bucket: Message, shared: Sequence[Message]) -> None:
        await self._control("/weights/ipc", {**bucket, "shared": shared[0]})

    async def finish_update(self, version: int) -> None:
        await self._control("/weights/commit", {"version": version})

    async def _held_weights(self) -> Held:
        answer = await self._server.get("/weights/digests", self._terms.sync_timeout)
        return Held(answer["weights"], like_ours=answer["dtype"] == self._terms.dtype)

    async def _held_adapter(self) -> Held:
        return Held((await self._server.get("/weights/digests", self._terms.sync_timeout))["adapter"], like_ours=True)


def _prompt(ids: Sequence[int]) -> dict[str, Any]:
    pictures = [token.picture.url for token in dict.fromkeys(token for _, token in picture_spans(ids))]
    return {"prompt_ids": ids} | ({"pictures": pictures} if pictures else {})
