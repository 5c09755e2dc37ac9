"""The routes that sample: OpenAI's, and `/generate` and `/score` for token ids alone."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import Field

from skyrl_gym.chat import MAX_BODY_BYTES, ApiError, Bodies, ChatRequest, CompletionRequest, event, models_body
from skyrl_gym.pictures import with_pictures
from skyrl_gym.rollout import ChatFormat, Sample, SamplingParams
from skyrl_train.error import Error
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.inference_engines.server.held_weights import HeldWeights
from skyrl_train.inference_engines.server.requests import Body, read_as, read_body, while_connected
from skyrl_train.inference_engines.traces import NO_TRACES, TracedSample, Traces, encode_routes
from skyrl_train.models.routes import KEY as ROUTES_KEY

MAX_REQUESTS = 2**16  # replies that are running or waiting
MAX_BYTES_WITH_PICTURES = 2**28  # a request for a late turn holds all its episode's

type Jobs = Sequence[tuple[Sequence[int], SamplingParams]]


class _Prompt(Body):
    prompt_ids: Annotated[list[int], Field(min_length=1)]
    pictures: list[Annotated[str, Field(pattern="^data:")]] = []  # those whose tokens are among the ids


class _Generate(_Prompt):
    params: SamplingParams
    traces: Traces = NO_TRACES


class _Score(_Prompt):
    reply_ids: Annotated[list[int], Field(min_length=1)]
    temperature: Annotated[float, Field(gt=0)] = 1.0


class SamplingRoutes:
    def __init__(self, engine: NativeEngine, weights: HeldWeights, chat: ChatFormat, model: str, context: int) -> None:
        self._engine, self._weights, self._chat, self._model, self._context = engine, weights, chat, model, context
        self._reported = 0  # of the engine's computed tokens
        self.router = APIRouter()
        self.router.get("/v1/models")(self.models)
        self.router.post("/v1/completions")(self.completions)
        self.router.post("/v1/chat/completions")(self.chat_completions)
        self.router.post("/generate")(self.generate)
        self.router.post("/score")(self.score)

    async def models(self) -> dict[str, Any]:
        return models_body(self._model, max_model_len=self._context)

    async def completions(self, request: Request) -> Response:
        asked = await asyncio.to_thread(CompletionRequest.parse, await read_body(request))
        return await self._answer(request, asked, await asyncio.to_thread(asked.prompt_ids, self._chat))

    async def chat_completions(self, request: Request) -> Response:
        asked = await asyncio.to_thread(ChatRequest.parse, await read_body(request))
        return await self._answer(request, asked, [(await asyncio.to_thread(asked.transcript, self._chat)).ids])

    async def generate(self, request: Request) -> Response:
        asked = await self._read(_Generate, request)
        self._admit([(asked.prompt_ids, asked.params)])
        sample = await while_connected(request, self._sample(asked.prompt_ids, asked.params, asked.traces))
        # Requests share their tokens, so each reply carries what was computed since the one before.
        computed, self._reported = self._engine.computed_tokens - self._reported, self._engine.computed_tokens
        body = {field.name: getattr(sample, field.name) for field in dataclasses.fields(Sample)}
        if isinstance(sample, TracedSample):
            body["support"] = sample.support and sample.support.sets()
            body["routes"] = None if sample.routes is None else encode_routes(sample.routes)
        return JSONResponse(body | {"computed_tokens": computed})

    async def score(self, request: Request) -> Response:
        asked = await self._read(_Score, request)
        self._admit([(asked.prompt_ids, SamplingParams(max_tokens=len(asked.reply_ids)))])
        scoring = self._engine.score(asked.prompt_ids, asked.reply_ids, asked.temperature)
        return JSONResponse({"logprobs": await while_connected(request, scoring)})

    async def _read[Kind: _Prompt](self, kind: type[Kind], request: Request) -> Kind:
        pictures = getattr(self._chat.tokenizer, "picture_format", None)
        asked = await read_as(kind, request, MAX_BODY_BYTES if pictures is None else MAX_BYTES_WITH_PICTURES)
        if asked.pictures:
            if pictures is None:
                raise ApiError(f"{self._model} takes no pictures", param="pictures")
            tokens = await asyncio.to_thread(lambda: [*map(pictures.token, asked.pictures)])
            asked.prompt_ids = with_pictures(tokens, asked.prompt_ids)
        return asked

    async def _answer(
        self, request: Request, asked: ChatRequest | CompletionRequest, prompts: list[list[int]]
    ) -> Response:
        if asked.model not in (None, self._model):
            raise ApiError(f"this server has only the model {self._model}", 404, param="model", code="model_not_found")
        jobs = [
            (prompt, asked.sampling_params(len(prompt), self._context, self._chat.end_ids, choice))
            for prompt in prompts
            for choice in range(asked.n)
        ]
        self._admit(jobs)
        bodies = Bodies(asked, self._chat, self._model, prompts)
        if asked.stream:
            return StreamingResponse(self._events(bodies, jobs), media_type="text/event-stream")
        samples = await while_connected(request, asyncio.gather(*(self._sample(*job) for job in jobs)))
        return JSONResponse(await asyncio.to_thread(bodies.whole, samples))

    def _admit(self, jobs: Jobs) -> None:
        if self._weights.asleep:
            raise ApiError("the engine is asleep; POST /wake_up", 503)
        if self._engine.requests + len(jobs) > MAX_REQUESTS:
            raise ApiError(f"the engine has {MAX_REQUESTS} requests already", 503)
        for prompt, params in jobs:
            if len(prompt) + params.max_tokens > self._context:
                raise ApiError(f"the prompt and the reply may have {self._context} tokens in all")
            self._engine.check(prompt, params)

    async def _sample(self, prompt: Sequence[int], params: SamplingParams, traces: Traces = NO_TRACES) -> Sample:
        if traces.routes and not self._engine.traces.routes:
            raise ApiError(f"the engine records no routes; start it with {ROUTES_KEY}=true")
        try:
            return await self._engine.sample(prompt, params, traces)
        except Error as error:
            raise ApiError(str(error), 503 if self._weights.asleep else 500) from error

    async def _events(self, bodies: Bodies, jobs: Jobs) -> AsyncIterator[bytes]:
        events = asyncio.Queue[bytes | None]()

        async def follow(index: int) -> None:
            try:
                async with contextlib.aclosing(self._engine.stream(*jobs[index])) as parts:
                    async for part, last in parts:
                        events.put_nowait(event(bodies.chunk(index, part, last)))
            except Exception as error:  # the status has been sent
                events.put_nowait(event(ApiError(str(error), 500).body()))
            events.put_nowait(None)

        following = [asyncio.create_task(follow(index)) for index in range(len(jobs))]
        try:
            for _ in jobs:
                while (next_event := await events.get()) is not None:
                    yield next_event
            yield bodies.end()
        finally:
            for task in following:
                task.cancel()
