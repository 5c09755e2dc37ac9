"""A run's engines in other processes: launching or finding them, and choosing their weight sync."""

import asyncio
import contextlib
import logging
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from skyrl_train.assembly.engine_choices import check_cuda_compiler, engine_url, sends_adapter, sync_method
from skyrl_train.assembly.engine_commands import engine_command
from skyrl_train.assembly.parts import Parts
from skyrl_train.blocking import run_blocking
from skyrl_train.error import ConfigError, Error
from skyrl_train.inference_engines.remote.client import Client, Terms
from skyrl_train.inference_engines.remote.connection import EngineFault, Refusal, allow_many_connections
from skyrl_train.inference_engines.remote.member import Ended, Member
from skyrl_train.inference_engines.remote.native import NativeClient
from skyrl_train.inference_engines.remote.router import Router
from skyrl_train.inference_engines.remote.sglang import SglangClient
from skyrl_train.inference_engines.remote.vllm import VllmClient
from skyrl_train.placement.launcher import Launcher
from skyrl_train.serving import api_key
from skyrl_train.weight_sync.base import Send
from skyrl_train.weight_sync.buckets import dtype_name
from skyrl_train.weight_sync.by_files import AdapterSync, DeltaSync, DiskSync
from skyrl_train.weight_sync.by_streams import BroadcastSync, IpcSync
from skyrl_train.weight_sync.publisher import Publisher, Route

logger = logging.getLogger(__name__)

POLL_SECONDS, ASK_SECONDS, REMINDER_SECONDS, CLOSE_SECONDS = 0.25, 5.0, 60.0, 5.0

_CLIENTS: dict[str, type[Client]] = {"native": NativeClient, "sglang": SglangClient, "vllm": VllmClient}


class Engines:
    """Making it launches them, and returns at once. The launcher ends them."""

    def __init__(self, parts: Parts, launcher: Launcher) -> None:
        self._parts, generator = parts, parts.config.generator
        self._deadline = time.monotonic() + parts.config.trainer.placement.start_timeout
        colocated = launcher.colocated and not generator.remote_inference_engine_urls
        self.method = sync_method(parts, colocated)
        # Only ours can sleep on a CPU.
        self._sleeps = colocated and (parts.device.type == "cuda" or generator.backend == "native")
        self._servers: list[tuple[str, Ended]] = [
            (engine_url(url), _never) for url in generator.remote_inference_engine_urls
        ]
        self._key = api_key() if self._servers else launcher.key
        launches_here = not self._servers and not parts.config.trainer.placement.on_ray
        if launches_here and generator.backend == "sglang" and parts.device.type == "cuda":
            check_cuda_compiler()
        for index in range(0 if self._servers else generator.num_inference_engines):
            command = engine_command(parts, launcher.key, self.method, self._sleeps, index)
            process = launcher.start_engine(index, command)
            self._servers.append((process.url, process.ended))
        self._router: Router | None = None
        self._sync: tuple[Publisher, Path] | None = None

    def engine(self) -> Router:
        """Waits until all are ready."""
        if self._router is None:
            members = _members(self._parts, self._servers, self._key)
            run_blocking(self._wait_for(members))
            self._parts.cut_sequences_at(min(member.client.context for member in members))
            self._router = _router(self._parts, members, self._sleeps)
        return self._router

    def weight_sync(self, send: Send, folder: Path) -> Publisher:
        """`folder` is its own: it is emptied now, and removed at the end."""
        parts, generator = self._parts, self._parts.config.generator
        shutil.rmtree(folder, ignore_errors=True)
        tied, bucket_bytes = parts.model.config.tie_word_embeddings, int(generator.weight_sync_bucket_mb * 2**20)
        route = Route(
            send,
            self.engine(),
            folder.absolute(),
            dtype_name(parts.engine_dtype),
            tied,
            bucket_bytes,
            generator.weight_sync_check,
        )
        self._sync = self._publisher(route), folder
        return self._sync[0]

    def close(self) -> None:
        if self._sync is not None:
            (publisher, folder), self._sync = self._sync, None
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(TimeoutError):
                run_blocking(asyncio.wait_for(publisher.close(), CLOSE_SECONDS))

    def _publisher(self, route: Route) -> Publisher:
        generator = self._parts.config.generator
        ranks = generator.inference_engine_tensor_parallel_size
        match self.method:
            case "adapter":
                return AdapterSync(route)
            case "delta":
                return DeltaSync(route, generator.weight_sync_snapshot_interval)
            case "ipc":
                return IpcSync(route, len(self._servers), ranks)
            case "broadcast":
                backend = "nccl" if self._parts.device.type == "cuda" else "gloo"
                backend = "bare_nccl" if generator.backend == "vllm" else backend
                return BroadcastSync(route, backend, ranks, generator.weight_sync_timeout)
            case _:
                return DiskSync(route)

    async def _wait_for(self, members: Sequence[Member]) -> None:
        waiting, remind_at = list(members), time.monotonic() + ASK_SECONDS
        while waiting:
            if ended := next(filter(None, (member.ended() for member in members)), None):
                raise Error(f"an engine did not start: {ended}")
            if (problem := await _not_ready(client := waiting[0].client)) is None:
                waiting.pop(0)
                continue
            if time.monotonic() > self._deadline:
                raise Error(f"trainer.placement.start_timeout has passed, and the engine at {client.url} {problem}")
            if time.monotonic() > remind_at:
                logger.info("waiting for the engine at %s", client.url)
                remind_at += REMINDER_SECONDS
            await asyncio.sleep(POLL_SECONDS)


def connect(parts: Parts, urls: Sequence[str], key: str | None) -> Router:
    """For a process that only samples, from engines that `Engines` has checked."""
    return _router(parts, _members(parts, [(url, _never) for url in urls], key), sleeps=False)


async def _not_ready(client: Client) -> str | None:
    try:
        await asyncio.wait_for(client.check(), ASK_SECONDS)
    except Refusal as error:
        raise ConfigError(f"the engine at {client.url} {error}") from error
    except (EngineFault, TimeoutError) as error:
        return str(error) or "does not answer"
    return None


def _members(parts: Parts, servers: Sequence[tuple[str, Ended]], key: str | None) -> list[Member]:
    generator = parts.playing_config.generator
    terms = Terms(
        model=parts.model.path,
        context=generator.max_sequence_length or 0,
        adapter=sends_adapter(parts.config),
        dtype=dtype_name(parts.engine_dtype),
        health_timeout=generator.engine_timeout,
        sync_timeout=generator.weight_sync_timeout,
    )
    # Enough to keep an engine's queue filled. Running out of files would look like the death of every engine.
    connections = max(min(2 * generator.max_num_seqs, allow_many_connections() // 2 // max(len(servers), 1)), 1)
    return [Member(_CLIENTS[generator.backend](url, key, terms), ended, connections) for url, ended in servers]


def _router(parts: Parts, members: Sequence[Member], sleeps: bool) -> Router:
    return Router(members, parts.chat.end_ids, parts.config.generator.max_num_seqs, sleeps)


def _never() -> None:
    """Of a server that we did not launch, we cannot tell that it has ended."""
