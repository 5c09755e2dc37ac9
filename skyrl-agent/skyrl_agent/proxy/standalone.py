"""`skyrl-agent proxy`: records programs that someone else starts and grades, with a URL for each episode."""

import asyncio
import gc
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.routing import Route

from skyrl_agent.config.schema import GeneratorConfig
from skyrl_agent.episode.episode import Broken, Cut, Episode
from skyrl_agent.episode.policy import Policy, with_template_kwargs
from skyrl_agent.episode.result import Result, save_result
from skyrl_agent.proxy.recording import Recording
from skyrl_agent.proxy.server import chat_routes, route
from skyrl_gym.chat import ApiError, read_json
from skyrl_gym.error import DataError
from skyrl_gym.rollout import Failure, derive_seed

MAX_OPEN_EPISODES = 10_000
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,127}", re.ASCII)


def collect_rarely() -> None:
    """Makes full garbage collections a hundred times rarer, for the rest of the process.

    Each walks every open episode, and stops all requests for a third of a second.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)


@dataclass(frozen=True)
class _Open:
    recording: Recording
    expiry: asyncio.TimerHandle


class Episodes:
    """Keeps the standalone proxy's open episodes.

    An episode starts with the first request to its URL. It is saved when it is finished, when it expires, or when the
    proxy stops.
    """

    def __init__(self, policy: Policy, limits: GeneratorConfig, model: str, folder: Path) -> None:
        self._policy = with_template_kwargs(policy, limits.chat_template_kwargs)
        self._limits, self._model, self._folder = limits, model, folder
        self._open: dict[str, _Open] = {}
        self._record("trial")  # a back end without tokens is refused now

    def routes(self, key: str | None) -> list[Route]:
        prefix = "/episodes/{name}"
        return [
            *chat_routes(prefix, self._model, self._find, key),
            route(f"{prefix}/finish", "POST", self._finish, key),
        ]

    def abandon_all(self) -> None:
        for name in list(self._open):
            self._abandon(name, Failure("environment", "the proxy stopped before the episode was finished"))

    def _find(self, request: Request) -> Recording:
        if (name := self._name(request)) not in self._open:
            if len(self._open) >= MAX_OPEN_EPISODES:
                raise ApiError(f"{MAX_OPEN_EPISODES} episodes are open; finish some first", 429)
            seconds = self._limits.max_seconds + self._limits.grade_timeout
            late = Failure("timeout", f"the episode was not finished within {seconds:g} s")
            expiry = asyncio.get_running_loop().call_later(seconds, self._abandon, name, late)
            self._open[name] = _Open(self._record(name), expiry)
        return self._open[name].recording

    def _record(self, name: str) -> Recording:
        params = replace(self._limits.sampling(training=True), seed=derive_seed(self._limits.seed, name))
        return Recording(Episode(self._policy, self._limits, params, Result().trajectory), self._model)

    def _name(self, request: Request) -> str:
        if not _NAME.fullmatch(name := request.path_params["name"]):
            raise ApiError("an episode's name has up to 128 letters, digits, dots, dashes and underscores")
        if name not in self._open and (self._folder / f"{name}.json").exists():
            raise ApiError(f"the episode '{name}' has ended; choose another name", 410)
        return name

    async def _finish(self, request: Request, body: bytes) -> dict[str, Any]:
        if (name := self._name(request)) not in self._open:
            raise ApiError(f"there is no episode '{name}'", 404)
        recording, verdict = self._open[name].recording, _verdict(read_json(body))
        result = Result(replace(recording.episode.trajectory))  # a copy, in case saving fails
        try:
            recording.check()
        except Cut as cut:
            result.cut(cut.ended_by, self._limits.mask_cut)
        except Broken as broken:
            verdict = broken.failure
        if isinstance(verdict, Failure):
            result.fail(verdict)
        else:
            result.score(*verdict)
        try:
            self._save(name, result)
        except DataError as error:
            raise ApiError(f"{error}; the episode is still open", 500) from None
        return result.to_json()

    def _abandon(self, name: str, failure: Failure) -> None:
        result = Result(self._open[name].recording.episode.trajectory)
        result.fail(failure)
        self._save(name, result)

    def _save(self, name: str, result: Result) -> None:
        save_result(result, self._folder / f"{name}.json")
        self._open.pop(name).expiry.cancel()


def _verdict(given: dict[str, Any]) -> tuple[float, bool] | Failure:
    if given.keys() == {"error"} and isinstance(given["error"], str):
        return Failure("environment", given["error"])
    reward, success = given.get("reward"), given.get("success")
    is_number = isinstance(reward, int | float) and abs(reward) < 1e300
    if given.keys() - {"reward", "success"} or not is_number or not isinstance(success, bool | None):
        raise ApiError('send {"reward": a finite number}, with "success" if you like, or {"error": "why"}')
    return float(given["reward"]), given["reward"] > 0 if success is None else success
