"""API keys. Each is 256 random bits, so a fast hash is enough to store it by."""

import hashlib
import re
import secrets

from sqlalchemy import bindparam
from sqlmodel import Session, col, select

from tx.error import TxError, Unauthorized
from tx.tinker.store.tables import ApiKey

PREFIX = "tml-"  # the SDK insists on it

# Every request runs this, so it is built once.
_VALID = select(ApiKey.tenant).where(ApiKey.digest == bindparam("digest"), ~col(ApiKey.revoked))
_LOOK_UP = select(_VALID.scalar_subquery(), select(ApiKey.digest).exists())


def add_key(session: Session, tenant: str) -> str:
    """Creates and returns an API key, which is never shown again. Keys of one name share their runs."""
    if not re.fullmatch(r"[\w.@-]{1,64}", tenant):
        raise TxError("a key's name is up to 64 letters, digits and . _ @ -")
    key = PREFIX + secrets.token_urlsafe(32)
    session.add(ApiKey(digest=_digest(key), tenant=tenant))
    return key


def revoke_keys(session: Session, tenant: str) -> int:
    keys = session.exec(select(ApiKey).where(ApiKey.tenant == tenant)).all()
    if not keys:
        raise TxError(f"no key is named '{tenant}'; see `tx keys list`")
    for key in keys:
        key.revoked = True
    return len(keys)


def all_keys(session: Session) -> list[ApiKey]:
    return list(session.exec(select(ApiKey).order_by(col(ApiKey.created))))


def has_keys(session: Session) -> bool:
    """Whether any key was ever added. Revoked ones count, so that revoking the last does not open the server."""
    return session.exec(select(ApiKey.digest).limit(1)).first() is not None


def tenant_of(session: Session, key: str, *, local: bool) -> str:
    if not key.startswith(PREFIX):
        raise Unauthorized(f"send a key that starts with {PREFIX}, as X-API-Key or as a bearer token")
    tenant, closed = session.connection().execute(_LOOK_UP, {"digest": _digest(key)}).one()
    if tenant is not None:
        return tenant
    if closed:
        raise Unauthorized("this key is unknown or revoked")
    if not local:
        raise Unauthorized("this server has no keys, so it only answers to localhost; see `tx keys add`")
    return f"key:{_digest(key)[:32]}"


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
