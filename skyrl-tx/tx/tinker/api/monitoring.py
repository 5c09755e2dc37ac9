"""Prometheus metrics, and a log line for each request. Neither holds a key, a token, or a name that a client chose."""

import datetime
import http
import logging
import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
HTTP_REQUESTS = Counter("tx_http_requests", "HTTP requests.", ["method", "route", "status"], registry=REGISTRY)
HTTP_SECONDS = Histogram("tx_http_seconds", "Time to answer over HTTP.", ["route"], buckets=SECONDS, registry=REGISTRY)
REQUESTS = Counter("tx_requests", "Queued requests that ended.", ["base_model", "kind", "outcome"], registry=REGISTRY)
REQUEST_SECONDS = Histogram(
    "tx_request_seconds", "From queueing to the answer.", ["base_model", "kind"], buckets=SECONDS, registry=REGISTRY
)
TOKENS = Counter("tx_tokens", "Tokens of answered requests.", ["base_model", "kind"], registry=REGISTRY)
QUEUED = Gauge("tx_queued_requests", "Unanswered requests.", registry=REGISTRY)
RUNS = Gauge("tx_runs", "Runs of unfinished sessions.", registry=REGISTRY)
DISK_BYTES = Gauge("tx_disk_bytes", "What counts toward the keys' quotas.", registry=REGISTRY)
ENGINE_READY = Gauge("tx_engine_ready", "1 unless the engine is starting.", registry=REGISTRY)
ENGINE_RESTARTS = Counter("tx_engine_restarts", "Deaths of the engine.", registry=REGISTRY)


def record_answer(
    id: str, tenant: str, base_model: str, kind: str, created: float, outcome: str, tokens: dict[str, int]
) -> None:
    """Counts and logs the end of a queued request."""
    seconds = time.time() - created
    REQUESTS.labels(base_model, kind, outcome).inc()
    REQUEST_SECONDS.labels(base_model, kind).observe(seconds)
    for name, count in tokens.items():
        TOKENS.labels(base_model, name).inc(count)
    counts = {f"{name}_tokens": count for name, count in tokens.items()}
    _log(tenant, request=id, kind=kind, outcome=outcome, seconds=f"{seconds:.3f}", **counts)


class RecordRequests:
    """Middleware that counts and logs each HTTP request, by its route's pattern and never by its path."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.monotonic(), 499  # nginx's number for a client that left before the answer

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            status = 500
            raise
        finally:
            seconds, route = time.monotonic() - start, getattr(scope.get("route"), "path", "-")
            method = scope["method"] if scope["method"] in http.HTTPMethod else "-"
            HTTP_REQUESTS.labels(method, route, status).inc()
            HTTP_SECONDS.labels(route).observe(seconds)
            tenant = scope.get("state", {}).get("tenant", "-")
            _log(tenant, method=method, route=route, status=status, seconds=f"{seconds:.3f}")


def _log(tenant: str, **fields: object) -> None:
    shown = tenant[:12] if tenant.startswith("key:") else tenant  # an unlisted key's tenant is its hash
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    logger.info("%s tenant=%s %s", now, shown, " ".join(f"{name}={value}" for name, value in fields.items()))
