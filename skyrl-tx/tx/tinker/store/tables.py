"""The schema. A change here needs a migration beside it. Times are seconds since the epoch."""

import time
import uuid
from typing import Any

from sqlalchemy import JSON, BigInteger, Column, Double, Index, Integer, LargeBinary, UniqueConstraint
from sqlmodel import Field, SQLModel


def new_id() -> str:
    return uuid.uuid4().hex


def _now() -> Any:
    return Field(default_factory=time.time, sa_type=Double)


class Fact(SQLModel, table=True):
    """A named value that holds for the whole database, such as the state folder that it belongs to."""

    name: str = Field(primary_key=True)
    value: str


class ApiKey(SQLModel, table=True):
    digest: str = Field(primary_key=True)
    tenant: str
    revoked: bool = False
    created: float = _now()


class ClientSession(SQLModel, table=True):
    id: str = Field(default_factory=new_id, primary_key=True)
    tenant: str = Field(index=True)
    details: dict[str, Any] = Field(sa_type=JSON)
    finished: bool = False
    created: float = _now()
    last_heard: float = _now()


class Run(SQLModel, table=True):
    """An adapter in training; the SDK also calls it a model."""

    id: str = Field(primary_key=True)
    tenant: str = Field(index=True)
    session_id: str = Field(index=True)
    base_model: str
    lora: dict[str, Any] = Field(sa_type=JSON)
    seed: int = Field(sa_type=BigInteger)
    user_metadata: dict[str, Any] = Field(sa_type=JSON)
    state_location: str | None = None  # None: as the seed makes it
    state_bytes: int = Field(sa_type=BigInteger)  # what its weights and moments take, once written
    error: str | None = None  # why it can take no more requests
    ended: bool = False  # with its session, so that its state is gone
    last_seq_id: int = Field(default=0, sa_type=BigInteger)
    last_pass_bytes: int = Field(default=0, sa_type=BigInteger)  # of that request, if it was a forward_backward
    created: float = _now()
    last_request: float = _now()


class Checkpoint(SQLModel, table=True):
    id: str = Field(primary_key=True)
    tenant: str = Field(index=True)
    run_id: str = Field(index=True)
    kind: str  # weights, sampler_weights or external_weights
    name: str | None  # None: only a sampling session refers to it
    location: str = Field(index=True)  # copies share it
    files: dict[str, int] = Field(sa_type=JSON)  # their sizes in bytes
    user_metadata: dict[str, Any] = Field(sa_type=JSON)
    public: bool = False
    created: float = _now()
    expires: float | None = Field(default=None, sa_type=Double)  # deleting is expiring now

    @property
    def path(self) -> str:
        return f"tinker://{self.run_id}/{self.kind}/{self.name}"


class SamplingSession(SQLModel, table=True):
    id: str = Field(primary_key=True)
    tenant: str
    session_id: str = Field(index=True)
    base_model: str
    checkpoint_id: str | None = None  # None: the base model
    path: str | None = None
    follows: str | None = Field(default=None, index=True)  # the run whose in-flight saves replace its checkpoint


class Request(SQLModel, table=True):
    """A queued request and, once there is one, its answer.

    It is `open` until its effect is on disk. A `forward_backward` is answered before its gradient is on disk, so a
    restart runs it again.
    """

    __table_args__ = (
        UniqueConstraint("owner", "seq_id", name="uq_request_owner_seq_id"),
        Index("ix_request_tenant_answered", "tenant", "answered"),
        {"sqlite_autoincrement": True},
    )

    number: int | None = Field(
        default=None, sa_column=Column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    )
    id: str = Field(default_factory=new_id, unique=True, index=True)
    tenant: str
    owner: str  # a run or a sampling session
    seq_id: int = Field(sa_type=BigInteger)
    kind: str
    base_model: str
    created: float = _now()
    arguments: dict[str, Any] = Field(sa_type=JSON)
    tensors: bytes | None = Field(default=None, sa_type=LargeBinary)  # safetensors
    open: bool = Field(default=True, index=True)
    crashes: int = 0  # of the engine, while it was running this
    answered: float | None = Field(default=None, sa_type=Double, index=True)
    result: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)
    result_tensors: bytes | None = Field(default=None, sa_type=LargeBinary)
