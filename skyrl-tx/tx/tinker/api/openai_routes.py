"""Sampling through OpenAI's protocol. `model` is a base model's name or a checkpoint's path."""

import asyncio
import json
import time
from collections.abc import Callable
from typing import Any

import fastapi
import jinja2
from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from sqlmodel import col, select
from starlette.concurrency import run_in_threadpool

from tx.error import TooLarge, TxError
from tx.tinker.api import bodies
from tx.tinker.api.answers import samples_of
from tx.tinker.api.base_models import ServedModel
from tx.tinker.api.openai_bodies import Chat, Completing, Completion
from tx.tinker.api.sampling_routes import named_weights, sample_request, submit_sample
from tx.tinker.api.service import Server, Service, Tenant
from tx.tinker.store import checkpoints, queue
from tx.tinker.store.tables import Checkpoint, Request

router = APIRouter(prefix="/oai/api/v1")

DEADLINE_SECONDS = 3600
CHARACTERS_A_TOKEN = 16  # at most, on average

type Json = dict[str, Any]


@router.get("/models")
def models(server: Server, tenant: Tenant) -> Json:
    wanted = (Checkpoint.tenant == tenant, Checkpoint.kind == "sampler_weights", col(Checkpoint.name).is_not(None))
    with server.database.read() as session:
        saved = session.exec(select(Checkpoint).where(*wanted, checkpoints.unexpired())).all()
    created = dict.fromkeys(server.settings.base_model, 0) | {each.path: int(each.created) for each in saved}
    data = [{"id": name, "object": "model", "created": at, "owned_by": "tx"} for name, at in created.items()]
    return {"object": "list", "data": data}


@router.post("/completions")
async def completions(body: Completion, http: fastapi.Request, server: Server, tenant: Tenant) -> Response:
    def prompt(model: ServedModel) -> list[int]:
        return model.tokenizer.encode(_bounded(model, body.prompt)) if isinstance(body.prompt, str) else body.prompt

    def choice(text: str, scored: list[Json]) -> Json:
        logprobs = {
            "tokens": [each["token"] for each in scored],
            "token_logprobs": [each["logprob"] for each in scored],
            "top_logprobs": [{top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in scored],
        }
        return {"text": text, "logprobs": None if body.logprobs is None else logprobs}

    reply = await _complete(http, server, tenant, body, prompt, body.logprobs or 0, choice)
    return _respond(body, reply | {"object": "text_completion"})


@router.post("/chat/completions")
async def chat_completions(body: Chat, http: fastapi.Request, server: Server, tenant: Tenant) -> Response:
    def prompt(model: ServedModel) -> list[int]:
        messages = [message.for_template() for message in body.messages]
        try:
            text = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except (ValueError, jinja2.TemplateError) as error:
            raise TxError(f"the model's chat template cannot render these messages: {error}") from error
        return model.tokenizer.encode(_bounded(model, text), add_special_tokens=False)

    def choice(text: str, scored: list[Json]) -> Json:
        message = {"delta" if body.stream else "message": {"role": "assistant", "content": text}}
        return {**message, "logprobs": {"content": scored} if body.logprobs else None}

    if body.top_logprobs and not body.logprobs:
        raise TxError("top_logprobs needs logprobs")
    body.max_tokens = body.max_completion_tokens or body.max_tokens
    reply = await _complete(http, server, tenant, body, prompt, body.top_logprobs, choice)
    return _respond(body, reply | {"object": "chat.completion.chunk" if body.stream else "chat.completion"})


async def _complete(
    http: fastapi.Request,
    server: Service,
    tenant: str,
    body: Completing,
    prompt: Callable[[ServedModel], list[int]],
    top: int,
    choice: Callable[[str, list[Json]], Json],
) -> Json:
    model, tokens, request_id = await run_in_threadpool(_submit, server, tenant, body, prompt, top)
    waiting = asyncio.create_task(server.answer_to(tenant, request_id, DEADLINE_SECONDS))
    leaving = asyncio.ensure_future(http.receive())  # the body has been read, so the next message is a disconnection
    done, pending = await asyncio.wait([waiting, leaving], return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    if (request := waiting.result() if waiting in done else None) is None:
        reason = "the client left" if leaving in done else f"the engine gave no answer in {DEADLINE_SECONDS} s"
        await run_in_threadpool(server.abandon, reason, Request.id == request_id)
        raise TxError(reason)
    if "error" in request.result:
        raise TxError(request.result["error"])
    samples = samples_of(queue.unpack(request.result_tensors))

    def choices() -> list[Json]:
        return [
            {"index": at, "finish_reason": "stop" if sample["stopped"] else "length"}
            | choice(_text(model, sample, request.arguments["params"]), _scored(model, sample))
            for at, sample in enumerate(samples)
        ]

    sampled = sum(len(sample["tokens"]) for sample in samples)
    usage = {"prompt_tokens": len(tokens), "completion_tokens": sampled, "total_tokens": len(tokens) + sampled}
    reply = {"id": request_id, "created": int(time.time()), "model": body.model, "usage": usage}
    return reply | {"choices": await run_in_threadpool(choices)}


def _bounded(model: ServedModel, text: str) -> str:
    """Returns `text`, or refuses it if it is too long to fit as a prompt.

    This comes before tokenizing, which takes hundreds of bytes a character.
    """
    if len(text) > (limit := CHARACTERS_A_TOKEN * model.max_sample_length):
        raise TooLarge(f"the prompt has over {limit:,} characters; the limit is {model.max_sample_length:,} tokens")
    return text


def _submit(
    server: Service, tenant: str, body: Completing, prompt: Callable[[ServedModel], list[int]], top: int
) -> tuple[ServedModel, list[int], str]:
    """Queues the sample, and returns its base model, its prompt and its request's id."""
    source = (None, body.model) if body.model.startswith("tinker://") else (body.model, None)
    with server.database.read() as session:
        model, weights = named_weights(session, server, tenant, *source)
    sampling = bodies.Sampling(**body.model_dump(include=set(bodies.Sampling.model_fields)))
    draw = bodies.Draw(num_samples=body.n, sampling_params=sampling, topk_sample_logprobs=top)
    request = sample_request(model, tenant, tokens := prompt(model), draw)
    # Here, `stop` adds to the ends. Qwen3.5's config lacks the one that ends a turn, which is the tokenizer's.
    request.arguments["params"]["stop_ids"] = sorted(
        {*model.architecture.end_ids, model.tokenizer.eos_token_id} - {None}
    )
    with server.database.write() as session:
        request_id = submit_sample(session, server, request, weights)
    server.engine.wake()
    return model, tokens, request_id


def _text(model: ServedModel, sample: Json, params: Json) -> str:
    """Decodes a sample, without the stop token or stop string that ended it."""
    tokens = sample["tokens"].tolist()
    text: str = model.tokenizer.decode(tokens[:-1] if tokens[-1] in params["stop_ids"] else tokens)
    return text[: min((text.index(stop) for stop in params["stop_strings"] if stop in text), default=None)]


def _scored(model: ServedModel, sample: Json) -> list[Json]:
    def entries(ids: Any, logprobs: Any) -> list[Json]:
        texts = (model.tokenizer.decode([token]) for token in ids.tolist())
        return [
            {"token": text, "logprob": value, "bytes": None}
            for text, value in zip(texts, logprobs.tolist(), strict=True)
        ]

    scored = entries(sample["tokens"], sample["logprobs"])
    for at, entry in enumerate(scored):
        has_top = "topk_ids" in sample
        entry["top_logprobs"] = entries(sample["topk_ids"][at], sample["topk_logprobs"][at]) if has_top else []
    return scored


def _respond(body: Completing, reply: Json) -> Response:
    """Returns the reply as JSON or as an event stream. A stream has the whole reply in one event."""
    if not body.stream:
        return JSONResponse(reply)
    events = [reply | {"usage": None}]
    if body.stream_options is not None and body.stream_options.include_usage:
        events.append(reply | {"choices": []})
    data = [*map(json.dumps, events), "[DONE]"]
    return Response("".join(f"data: {each}\n\n" for each in data), media_type="text/event-stream")
