"""Talks to an engine's server. Each kind of server has a subclass."""

import asyncio
import contextlib
import json
import operator
import resource
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from skyrl_gym.http import HttpClient, NoAnswer, TooLong
from skyrl_gym.pictures import PictureFormat
from skyrl_gym.rollout import Sample, SamplingParams
from skyrl_train.error import Error
from skyrl_train.inference_engines.traces import NO_TRACES, Traces, traced
from skyrl_train.packing import Experts, Support, TokenSequence
from skyrl_train.serving import KEY_VARIABLE, authorization
from skyrl_train.weight_sync.base import Receiver
from skyrl_train.weight_sync.check import Held, adapter_digests

MAX_ANSWER_BYTES = 2**28
MAX_OPEN_FILES = 2**18

ADAPTER = "skyrl-policy"  # its name on SGLang and vLLM


class EngineFault(Error):
    """The engine did not answer, or failed. Another may do better."""


class EngineBusy(EngineFault):
    """The engine takes no requests just now."""


class Refusal(Error):
    """The engine finds fault with the request."""


class Connection:
    """Exchanges JSON with one engine. It repeats no call, since the router may do better with another engine."""

    def __init__(self, url: str, key: str | None) -> None:
        self.url, self._http = url, HttpClient(MAX_ANSWER_BYTES, headers=authorization(key))

    async def get(self, path: str, timeout: float) -> Any:
        return await self._call("GET", path, None, timeout)

    async def post(self, path: str, body: Any, timeout: float | None) -> Any:
        """Returns the answer's JSON, or its text."""
        return await self._call("POST", path, body, timeout)

    async def _call(self, method: str, path: str, body: Any, timeout: float | None) -> Any:
        try:
            response = await self._http.call_async(method, self.url + path, timeout=timeout, json=body)
        except NoAnswer as error:
            how = f" in {timeout:g} s" if error.timed_out and timeout else f": {error}"
            raise EngineFault(f"did not answer {path}{how}") from None
        except TooLong:
            raise EngineFault(f"answered {path} with more than {MAX_ANSWER_BYTES // 2**20} MiB") from None
        status, content = response.status, response.content
        try:
            answer = json.loads(content)
        except (ValueError, RecursionError):
            answer = content.decode(errors="replace")
        if status == 200:
            return answer
        if status in (401, 403):
            raise Refusal(f"refuses our key; set {KEY_VARIABLE} to the one that it was started with")
        kind = EngineBusy if status in (429, 503) else EngineFault if status >= 500 else Refusal
        raise kind(f"answered {path} with {status}: {_message(answer)[:500]}")


def allow_many_connections() -> int:
    """Raises this process's limit on open files as far as it may go, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _message(answer: Any) -> str:
    while isinstance(answer, dict) and (
        keys := [key for key in ("error", "message", "error_message") if key in answer]
    ):
        answer = answer[keys[0]]
    return str(answer)


@dataclass(frozen=True)
class Terms:
    """What a run asks of each of its engines."""

    model: str
    context: int  # tokens of a prompt and its reply
    adapter: bool  # whether only an adapter is sent
    dtype: str  # that the weights are sent in
    health_timeout: float
    sync_timeout: float
    traces: Traces = NO_TRACES
    route_shape: tuple[int, ...] = ()  # of a token's, if they are asked for
    key_of_model: str = "trainer.policy.model.path"
    pictures: PictureFormat | None = None


@dataclass(frozen=True)
class Part:
    """A reply, or as much of it as the server drew."""

    ids: list[int]
    logprobs: list[float]
    versions: list[int]
    stopped: bool  # by a stop string or one of the request's own stop ids
    computed: int
    full: bool = False  # the server has no room for more
    support: Sequence[Sequence[int]] | None = None
    routes: Experts | None = None  # of the prompt and the reply, but for the last id


class Client(Receiver, ABC):
    owner: str  # as its list of models says
    health_path = "/health"

    def __init__(self, url: str, key: str | None, terms: Terms) -> None:
        self.url, self._terms = url, terms
        self._server = Connection(url, key)
        self.computed_tokens = 0
        self.context = terms.context  # `check` lowers it if the server takes fewer tokens than it lists

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        """Samples a reply.

        It asks for the rest if the server ended the reply for a reason of its own, such as a sync.
        """
        ids, logprobs, versions = list[int](), list[float](), list[int]()
        traces, sets = self._terms.traces.of(params), list[Sequence[int]]()
        routes = np.empty((0, *self._terms.route_shape), np.int16)
        while True:
            with _understanding("a reply"):
                part = await self._generate(
                    [*prompt_ids, *ids], replace(params, max_tokens=params.max_tokens - len(ids))
                )
                if part.ids:
                    self._check_traces(part, traces, len(prompt_ids) + len(ids))
                    sets += part.support or () if traces.support else ()
                    if traces.routes and part.routes is not None:
                        routes = np.concatenate([routes, part.routes[len(routes) :]])
                ids, logprobs, versions = ids + part.ids, logprobs + part.logprobs, versions + part.versions
                sample = Sample(ids, [*map(float, logprobs)], versions, "stop" if part.stopped else "length")
            self.computed_tokens += part.computed
            if part.stopped or part.full or len(ids) >= params.max_tokens:
                return traced(sample, Support.of(sets) if traces.support else None, routes if traces.routes else None)

    def _check_traces(self, part: Part, traces: Traces, prompt_length: int) -> None:
        sets = part.support or ()
        if traces.support and (len(sets) != len(part.ids) or not all(map(operator.contains, sets, part.ids))):
            raise Refusal("did not send the set that each token was drawn from; see docs/algorithms.md#replay")
        shape = (prompt_length + len(part.ids) - 1, *self._terms.route_shape)
        if traces.routes and (found := getattr(part.routes, "shape", None)) != shape:
            raise Refusal(f"sent routes of the shape {found}, not {shape}; see docs/algorithms.md#replay")

    async def score(self, path: TokenSequence, temperature: float) -> list[float]:
        """The logprobs of a sequence's targets."""
        with _understanding("logprobs"):
            logprobs = [*map(float, await self._score(path, temperature))]
        if len(logprobs) != len(path.targets):
            raise EngineFault(f"sent {len(logprobs)} logprobs for {len(path.targets)} tokens")
        return logprobs

    async def ping(self) -> None:
        await self._server.get(self.health_path, self._terms.health_timeout)

    async def check(self) -> None:
        """Raises `Refusal` for a server that the run cannot use, and `EngineFault` for one that is not ready."""
        await self.ping()
        await self.check_model()

    async def check_model(self) -> None:
        with _understanding("its list of models", Refusal):
            listed = (await self._server.get("/v1/models", self._terms.health_timeout))["data"][0]
            if listed["owned_by"] != self.owner:
                raise Refusal(f"is a server of {listed['owned_by']}, not of {self.owner}; check generator.backend")
            name, context = await self._model_name(listed), int(listed["max_model_len"])
        if not _same_model(name, self._terms.model):
            raise Refusal(f"serves {name}, and {self._terms.key_of_model} is {self._terms.model}")
        if context < self._terms.context:
            raise Refusal(f"takes {context} tokens, not {self._terms.context}; set generator.max_sequence_length")

    async def held(self) -> Held:
        try:
            with _understanding("its digests"):
                return await (self._held_adapter() if self._terms.adapter else self._held_weights())
        except Refusal:  # an older release, without the route
            return Held({}, like_ours=False)

    @abstractmethod
    async def _held_weights(self) -> Held: ...

    async def _held_adapter(self) -> Held:
        """The digests of the adapter that the server has loaded.

        SGLang and vLLM hash no adapter. They do name the folder that they read, and each sync has its own.
        """
        listed = (await self._server.get("/v1/models", self._terms.sync_timeout))["data"]
        folder = next((model["root"] for model in listed if model["id"] == ADAPTER), None)
        return Held(await asyncio.to_thread(adapter_digests, Path(folder)) if folder else {}, like_ours=True)

    async def _model_name(self, listed: dict[str, Any]) -> str:
        return listed.get("root") or listed["id"]

    async def _control(self, path: str, body: Any = None) -> Any:
        return await self._server.post(path, body, self._terms.sync_timeout)

    @abstractmethod
    async def _generate(self, prompt_ids: list[int], params: SamplingParams) -> Part: ...

    @abstractmethod
    async def _score(self, path: TokenSequence, temperature: float) -> list[float]: ...

    @abstractmethod
    async def sleep(self) -> None:
        """Frees the engine's memory. The next update wakes it."""

    @abstractmethod
    async def reset_prefix_cache(self) -> None: ...


@contextlib.contextmanager
def _understanding(what: str, kind: type[Error] = EngineFault) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise kind(f"sent {what} in a form that we do not know ({error!r}); check generator.backend") from error


def check_prompt_length(theirs: int, ids: Sequence[int]) -> None:
    """SGLang and vLLM write out each picture with a processor of their own."""
    if theirs != len(ids):
        raise Refusal(
            f"made {theirs} tokens of a prompt with pictures, and the learner makes {len(ids)}; start it with the "
            "options of trainer.vision.processor_kwargs"
        )


def versions_of(spans: Sequence[dict[str, Any]], tokens: int) -> list[int]:
    """Each token's weight version, from SGLang's or vLLM's labels.

    Weights that no run has labelled are the model's own.
    """
    versions = [0] * tokens
    for span in spans:
        for at in range(span["start"], min(span["end"], tokens)):
            versions[at] = int(span["version"]) if span["version"].isdecimal() else 0
    return versions


def joined_by_name(digests: Iterable[tuple[str, str]]) -> Held:
    """Joins the digests of all a server's ranks by name. A tensor that is the same on each keeps its one digest."""
    parts = defaultdict(list)
    for name, digest in digests:
        parts[name].append(digest)
    return Held({name: " ".join(dict.fromkeys(each)) for name, each in parts.items()}, like_ours=False)


def _same_model(theirs: str, ours: str) -> bool:
    """Whether two paths name the same model.

    Machines keep a model in different folders, and the hub's cache names its folder `models--owner--name`.
    """

    def name(path: str) -> str:
        parts = PurePosixPath(path).parts or ("",)
        return parts[-3].rpartition("--")[2] if len(parts) > 2 and parts[-2] == "snapshots" else parts[-1]

    return name(theirs).lower() == name(ours).lower()
