"""A model that a Tinker server holds: skyrl-tx, or the hosted service."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import httpx

from skyrl_train.config.trainer import TinkerConfig
from skyrl_train.error import ConfigError, TrainingError

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 10


class TinkerService:
    def __init__(self, config: TinkerConfig, base_model: str) -> None:
        """Connects to the server.

        It makes no request but for the server's health, since the SDK tries a dead server for five minutes.
        """
        try:
            import tinker
        except ImportError as error:
            raise ConfigError("trainer.strategy=tinker needs skyrl-train's `tinker` extra") from error
        if not os.environ.get("TINKER_API_KEY", "").startswith("tml-"):
            raise ConfigError("trainer.strategy=tinker needs a key that starts with tml- in TINKER_API_KEY")
        self.sdk, self.base_model, self.timeout = tinker, base_model, config.timeout
        self._url = config.base_url or os.environ.get("TINKER_BASE_URL")
        if self._url is not None:
            try:
                httpx.get(f"{self._url.rstrip('/')}/api/v1/healthz", timeout=CONNECT_SECONDS)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                raise ConfigError(f"no Tinker server answers at trainer.tinker.base_url: {error}") from error
        self.client = tinker.ServiceClient(base_url=self._url)

    def context_length(self) -> int | None:
        with self.asking("list its models"):
            models = self.rest().get_server_capabilities().result(self.timeout).supported_models
        for model in models:
            if model.model_name == self.base_model:
                return model.max_context_length
        names = ", ".join(str(model.model_name) for model in models)
        raise ConfigError(f"the Tinker server does not have '{self.base_model}'; it has {names}")

    def rest(self) -> Any:
        return self.sdk.RestClient(base_url=self._url)

    @contextlib.contextmanager
    def asking(self, to: str) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise TrainingError(f"the Tinker server did not {to} within trainer.tinker.timeout") from error
        except (
            self.sdk.TinkerError,
            httpx.HTTPError,
            ValueError,
        ) as error:  # the SDK raises the last for a lost future
            raise TrainingError(f"the Tinker server could not {to}: {error}") from error

    def close(self) -> None:
        """Lets the server free the live adapter. Saved checkpoints stay."""
        try:
            self.client.close("success").result(CONNECT_SECONDS)
        except Exception as error:  # whatever ended the run says more
            logger.debug("could not finish the Tinker session: %s", error)
