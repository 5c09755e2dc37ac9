"""`open_engine`: the native engine by itself, for code that plays its own episodes."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from skyrl_gym.rollout import Sampler
from skyrl_train.assembly.parts import Parts
from skyrl_train.assembly.plan import require_model
from skyrl_train.compute import compute
from skyrl_train.config import SkyRLConfig
from skyrl_train.error import ConfigError


@contextlib.asynccontextmanager
async def open_engine(config: SkyRLConfig) -> AsyncIterator[tuple[Sampler, Any, int]]:
    """A sampler of `trainer.policy.model.path`, its tokenizer, and the most tokens that a sequence may have."""
    require_model(config)
    if config.generator.backend != "native" or config.generator.remote_inference_engine_urls:
        raise ConfigError("only the native engine runs without a trainer; evaluate a server through its OpenAI API")
    parts = Parts(config)
    engine, context = parts.engine(), parts.playing_config.generator.max_sequence_length
    assert context is not None
    await engine.update_weights((await compute(parts.learner, None)).weights(), 0)
    try:
        yield engine, parts.chat.tokenizer, context
    finally:
        await engine.sleep()
