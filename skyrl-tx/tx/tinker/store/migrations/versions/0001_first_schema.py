"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _table(name: str, columns: dict[str, Any], *, optional: str = "", indexed: str = "", **options: Any) -> None:
    """Creates a table and its indexes. The first column is the primary key."""
    made = [
        sa.Column(column, kind, primary_key=not at, nullable=column in optional.split())
        for at, (column, kind) in enumerate(columns.items())
    ]
    op.create_table(name, *made, *options.pop("constraints", ()), **options)
    for column in indexed.split():
        op.create_index(f"ix_{name}_{column}", name, [column])


def upgrade() -> None:
    text, flag, time, big, json, blob = sa.String, sa.Boolean, sa.Double, sa.BigInteger, sa.JSON, sa.LargeBinary
    owned = {"id": text, "tenant": text}
    _table("fact", {"name": text, "value": text})
    _table("apikey", {"digest": text, "tenant": text, "revoked": flag, "created": time})
    session = {"details": json, "finished": flag, "created": time, "last_heard": time}
    _table("clientsession", owned | session, indexed="tenant")

    run = {"session_id": text, "lora": json, "seed": big, "user_metadata": json, "state_location": text, "error": text}
    run |= {"ended": flag, "last_seq_id": big, "created": time, "last_request": time}
    _table("run", owned | run, optional="state_location error", indexed="tenant session_id")

    checkpoint = {"run_id": text, "kind": text, "name": text, "location": text, "files": json, "user_metadata": json}
    checkpoint |= {"public": flag, "created": time, "expires": time}
    _table("checkpoint", owned | checkpoint, optional="name expires", indexed="tenant run_id")

    sampling = {"session_id": text, "checkpoint_id": text, "path": text, "follows": text}
    _table("samplingsession", owned | sampling, optional="checkpoint_id path follows", indexed="session_id follows")

    request = {"owner": text, "seq_id": big, "kind": text, "arguments": json, "tensors": blob, "open": flag}
    request |= {"crashes": sa.Integer, "answered": time, "result": json, "result_tensors": blob}
    _table(
        "request",
        {"number": big().with_variant(sa.Integer, "sqlite"), **owned, **request},
        optional="tensors answered result_tensors",
        indexed="open answered",
        constraints=[sa.UniqueConstraint("owner", "seq_id", name="uq_request_owner_seq_id")],
        sqlite_autoincrement=True,
    )
    op.create_index("ix_request_id", "request", ["id"], unique=True)
    op.create_index("ix_request_tenant_answered", "request", ["tenant", "answered"])
