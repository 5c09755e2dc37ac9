"""Gives runs, sampling sessions and requests their base model, and adds what quotas and split calls need."""

import time

import sqlalchemy as sa
from alembic import context, op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    connection, state_dir = op.get_bind(), context.config.attributes["state_dir"]
    model = connection.scalar(sa.text("SELECT value FROM fact WHERE name = 'base_model'")) or ""
    # With a default, SQLite adds a column in place, so the queue keeps its numbering.
    for table in ("run", "samplingsession", "request"):
        op.add_column(table, sa.Column("base_model", sa.String, nullable=False, server_default=""))
        connection.execute(sa.table(table, sa.column("base_model")).update().values(base_model=model))
    connection.execute(sa.text("DELETE FROM fact WHERE name = 'base_model'"))

    op.add_column("request", sa.Column("created", sa.Double, nullable=False, server_default="0"))
    connection.execute(sa.text("UPDATE request SET created = :now"), {"now": time.time()})
    for column in ("state_bytes", "last_pass_bytes"):
        op.add_column("run", sa.Column(column, sa.BigInteger, nullable=False, server_default="0"))
    for run, location in connection.execute(sa.text("SELECT id, state_location FROM run")).all():
        if location is not None:
            size = sum(file.stat().st_size for file in (state_dir / location).glob("*"))
            connection.execute(sa.text("UPDATE run SET state_bytes = :size WHERE id = :id"), {"size": size, "id": run})
    op.create_index("ix_checkpoint_location", "checkpoint", ["location"])
