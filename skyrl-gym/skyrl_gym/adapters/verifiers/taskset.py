"""Adapts a verifiers 0.4 taskset to our interface.

Its `Env.run`, stop conditions, tools and rewards run in this process, with this adapter as its only agent.
"""

import contextlib
import inspect
import itertools
import json
from collections.abc import AsyncIterator, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.agent import Segment, agent_config_fields
from verifiers.v1.episode import Episode
from verifiers.v1.graph import MessageNode
from verifiers.v1.session import call_hook
from verifiers.v1.state import state_cls
from verifiers.v1.trace import AgentInfo, Trace, TraceTask
from verifiers.v1.types import ToolCall
from verifiers.v1.utils import loaders
from verifiers.v1.utils.decorators import discover_decorated

from skyrl_gym.adapters.verifiers.driven import DrivenEnv, plain_message, share
from skyrl_gym.adapters.verifiers.toolsets import Toolbox
from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.envs.generated import DEFAULT_COUNTS
from skyrl_gym.error import ConfigError, DataError
from skyrl_gym.tools.calls import parse_tool_calls


class TasksetEnv(DrivenEnv):
    @classmethod
    def generate_rows(cls, split: str, count: int | None, **settings: Any) -> Iterator[dict[str, Any]]:
        taskset = cls._environment(settings).env.taskset
        for task in itertools.islice(
            share(taskset, split), count or (None if taskset.bounded else DEFAULT_COUNTS[split])
        ):
            prompt = [plain_message(message) for message in _opening(task.data)]
            yield {"prompt": prompt or "(The environment speaks first.)", "task": task.data.model_dump(mode="json")}

    @classmethod
    def _environment(cls, settings: Mapping[str, Any]) -> Any:
        return cls.loaded(settings, lambda: _load(cls.module.__name__, settings))

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> tuple[Any, Any]:
        loaded = cls._environment(settings.model_extra)
        kind = loaded.env.taskset.task_type()
        try:
            task = kind(kind.data_type().model_validate(extras["task"]), loaded.env.taskset.config.task)
        except (KeyError, ValueError) as error:
            raise DataError(f"the row needs the column 'task', as generated:<hub id>:train gives it: {error}") from None
        signals = [*task.hooks("reward"), *task.hooks("metric")]
        runtimes = [inspect.signature(signal).parameters.get("runtime") for signal in signals]
        if task.NEEDS_CONTAINER or task.data.image or any(one and one.default is one.empty for one in runtimes):
            raise _unsupported("a runtime to run commands in")
        if discover_decorated(task, "intercept"):
            raise _unsupported("to intercept the model's requests")
        return loaded, task

    async def play(self, prompt: ConversationType) -> float:
        loaded, task = self.truth
        agent = _Agent(self, loaded)
        agents = SimpleNamespace(**{loaded.role: agent})
        await loaded.env.setup(agents)
        await loaded.env.run(task, agents)
        if agent.trace is None:
            return 0.0
        await loaded.env.finalize(task, Episode(task=agent.trace.task, traces=[agent.trace], ok=True))
        scores = {name: reward.score for name, reward in agent.trace.rewards.items() if reward is not None}
        self.metrics = {**agent.trace.metrics, **scores}
        return agent.trace.reward


def _unsupported(need: str) -> ConfigError:
    return ConfigError(f"this verifiers environment needs {need}, which the adapter does not offer")


def _load(name: str, settings: Mapping[str, Any]) -> Any:
    if loaders.default_harness_id(name) == name:
        raise _unsupported("its own harness")
    written = {"taskset": {**settings, "id": name}}
    role, *others = agent_config_fields(loaders.resolve_env_config(written))
    if others:
        raise _unsupported("several agents")
    env = loaders.load_environment(loaders.resolve_env_config({**written, role: {"harness": {"id": "null"}}}))
    if type(env).start is not vf.Env.start:
        raise _unsupported("services that outlive an episode")
    return SimpleNamespace(env=env, role=role, shared_toolsets=None)


def _opening(data: Any) -> list[Any]:
    system = [vf.SystemMessage(content=data.system_prompt)] if data.system_prompt else []
    return system + _as_messages(data.prompt)


def _as_messages(said: Any) -> list[Any]:
    return [vf.UserMessage(content=said)] if isinstance(said, str) else list(said or ())


class _NoRuntime:
    def __getattr__(self, name: str) -> Any:
        raise _unsupported("a runtime to run commands in")


class _Agent:
    """Stands in for a verifiers agent in `Env.run`. It also serves as its own interaction object."""

    def __init__(self, env: DrivenEnv, loaded: Any) -> None:
        self._env, self._loaded, self._toolbox = env, loaded, Toolbox()
        self._unseen: list[Any] = []
        self.trace: Any = None

    async def run(self, task: Any) -> Any:
        async with self.interaction(task):
            await self.turn()
        return self.trace

    @contextlib.asynccontextmanager
    async def interaction(self, task: Any) -> AsyncIterator["_Agent"]:
        if self.trace is not None:
            raise _unsupported("several runs of the agent in one episode")
        self._task, role = task, self._loaded.role
        self.trace = Trace(
            task=TraceTask(type=type(task).__name__, data=task.data, key=task.key, hash=task.hash),
            agent=AgentInfo(config=getattr(self._loaded.env.config, role), name=role),
            state=state_cls(type(task))(),
        )
        await task.setup(self.trace, _NoRuntime())
        async with self._toolbox.serving(self._loaded, task, self.trace.state):
            self._record(_opening(task.data))
            yield self
        self.trace.stop("agent_completed")
        self.trace.ok = True
        await task.finalize(self.trace, _NoRuntime())
        await task.score(self.trace)

    async def turn(self, message: Any = None) -> Any:
        """Runs one turn of the agent: the model and its tools alternate until the model calls no tool."""
        self._record(_as_messages(message))
        said: list[Any] = []
        while (
            not await self._stopped()
            and (reply := await self._env.ask(self._unseen, self._toolbox.schemas)) is not None
        ):
            calls = parse_tool_calls(reply) if self._toolbox.schemas else []
            written = [
                ToolCall(id=f"call_{self._env.turns}_{number}", name=call.name, arguments=json.dumps(call.arguments))
                for number, call in enumerate(calls)
            ]
            said.append(vf.AssistantMessage(content=reply, tool_calls=written or None))
            self._record(said[-1:], sampled=True)
            self._unseen = []
            for call, named in zip(calls, written, strict=True):
                said.append(
                    vf.ToolMessage(tool_call_id=named.id, name=call.name, content=await self._toolbox.call(call))
                )
                self._record(said[-1:])
            if not calls:
                break
        return Segment(messages=said, terminated=not said)

    async def _stopped(self) -> bool:
        for stop in self._task.hooks("stop"):
            if await call_hook(stop, {Trace: self.trace}):
                self.trace.stop(stop.__name__)
                return True
        return False

    def _record(self, messages: list[Any], sampled: bool = False) -> None:
        for message in messages:
            parent = len(self.trace.nodes) - 1 if self.trace.nodes else None
            self.trace.nodes.append(MessageNode(parent=parent, message=message, sampled=sampled))
        self._unseen += messages
