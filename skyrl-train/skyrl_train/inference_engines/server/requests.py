"""Reading a request within its size limit, and noticing that its client has gone."""

import asyncio
from collections.abc import Awaitable

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError

from skyrl_gym.chat import MAX_BODY_BYTES, ApiError, read_json


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    """Reads a request's body. It stops just past the size limit, which `read_json` then refuses."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            break
    return bytes(body)


async def read_as[Kind: Body](kind: type[Kind], request: Request, limit: int = MAX_BODY_BYTES) -> Kind:
    if len(body := await read_body(request, limit)) > limit:
        raise ApiError(f"a request may have at most {limit // 2**20} MiB", 413)
    try:
        return kind.model_validate(read_json(body)) if len(body) <= MAX_BODY_BYTES else kind.model_validate_json(body)
    except ValidationError as error:
        raise ApiError.invalid(error) from None


async def while_connected[Result](request: Request, work: Awaitable[Result]) -> Result:
    """Awaits the work, and cancels it if the client leaves.

    The body has been read, so the only message left is that it did.
    """
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ApiError("the client has gone", 499)
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
