"""The keys of `trainer` that let sampling run ahead of training."""

from collections.abc import Iterator

from skyrl_train.config.section import Section, Whole


class AsyncKeys(Section):
    max_staleness: Whole = 0
    """A trained token is at most this many versions old. 0: synchronous."""


def idle_async_keys(keys: AsyncKeys) -> Iterator[tuple[str, str]]:
    yield from ()
