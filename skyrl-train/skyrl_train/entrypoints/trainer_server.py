"""`trainer`: one rank of the learners that a run in another process uses."""

import logging
import os
import sys
from typing import Any

import torch.distributed as dist

from skyrl_gym.envs import load_module
from skyrl_train.assembly.learner_choices import (
    agree_on_nccl,
    check_installed,
    check_ranks,
    learner_maker,
    learner_settings,
)
from skyrl_train.assembly.parts import Parts
from skyrl_train.assembly.plan import require_model
from skyrl_train.config import SkyRLConfig
from skyrl_train.error import ConfigError, LearnerLost
from skyrl_train.learners.remote.calls import Build, Calls
from skyrl_train.learners.remote.ranks import Relay, join_ranks
from skyrl_train.learners.remote.server import serve
from skyrl_train.serving import api_key, listen
from skyrl_train.weight_sync.buckets import dtype_name

logger = logging.getLogger(__name__)


def run_trainer(config: SkyRLConfig, host: str, port: int) -> None:
    """It serves one run after another, until it is stopped."""
    trainer, first = config.trainer, os.environ.get("RANK", "0") == "0"
    require_model(config)
    if trainer.strategy == "tinker":
        raise ConfigError("with trainer.strategy=tinker the Tinker server is the trainer; run `skyrl-train rl`")
    listening = listen(host, port, api_key()) if first else None
    check_installed(config)
    agree_on_nccl(config)
    for plugin in trainer.plugins:
        load_module(plugin)
    parts = Parts(config)
    join_ranks(parts.device, trainer.placement.call_timeout)
    calls = Calls(_builder(parts), learner_settings(config), parts.device, first=first)
    relay = Relay(calls, trainer.placement.call_timeout)
    try:
        if listening is None:
            relay.follow()
        else:
            logger.info("%d ranks wait for a run at http://%s:%d", dist.get_world_size(), *listening.getsockname()[:2])
            dtype = dtype_name(parts.execution.dtype)
            serve(relay, listening, api_key(), {"device": parts.device.type, "dtype": dtype})
    except LearnerLost as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # a clean exit would wait on collectives that can never end


def _builder(parts: Parts) -> Build:
    def build(roles: list[Any]) -> dict[str, Any]:
        for role in roles:
            check_ranks(parts, role, dist.get_world_size())
        maker, learners = learner_maker(parts, dist.get_world_size()), {}
        if "policy" in roles:
            learners["policy"] = maker.learner(parts.config.trainer.policy.optimizer_config)
        if "ref" in roles:
            learners["ref"] = maker.reference(learners.get("policy"))
        if "critic" in roles:
            learners["critic"] = maker.critic()
        return learners

    return build
