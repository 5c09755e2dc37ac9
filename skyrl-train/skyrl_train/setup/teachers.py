"""Checks a run's teachers, and reaches those that are behind a URL."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from skyrl_train.cancellation import run_blocking
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.placement import Role
from skyrl_train.error import ConfigError, Error
from skyrl_train.inference_engines.remote.client import Connection, Terms
from skyrl_train.inference_engines.remote.scorer import ServerScorer
from skyrl_train.learners.base import Example, ForwardOutput
from skyrl_train.methods.distillation import Teachers
from skyrl_train.serving import api_key
from skyrl_train.setup.context import RunContext, open_beside
from skyrl_train.setup.engines import CLIENTS, engine_url


@dataclass(frozen=True)
class ServedTeacher:
    scorer: ServerScorer

    def forward(self, examples: Sequence[Example], temperature: float) -> ForwardOutput:
        logprobs = self.scorer.logprobs([path for example in examples for path in example.paths], temperature)
        return ForwardOutput([*logprobs.split([*map(len, examples)])], 0, 0, entropy=None)


def check_teachers(config: SkyRLConfig) -> None:
    """Refuses what cannot work, from the config alone."""
    trainer, teachers = config.trainer, config.trainer.teacher.by_role()
    served = any(teacher.server_url for teacher in teachers.values())
    if served and trainer.algorithm.enable_sample_support_replay:
        raise ConfigError(
            "a teacher behind a URL scores over the whole vocabulary, so it cannot go with "
            "trainer.algorithm.enable_sample_support_replay"
        )
    if trainer.strategy == "tinker" and not all(teacher.server_url for teacher in teachers.values()):
        raise ConfigError("with trainer.strategy=tinker, a teacher needs a server_url")
    if teachers and trainer.algorithm.opd.exact_kl:
        sizes = [(keys.tensor_parallel_size, keys.sequence_parallel_size) for keys in (trainer.policy, trainer.teacher)]
        obstacles = {
            "there are several teachers": len(teachers) > 1,
            "the teacher is behind a URL": served,
            "the teacher has ranks of its own": trainer.placement.teacher_num_gpus_per_node is not None,
            "the teacher's parallel sizes differ from the policy's": sizes[0] != sizes[1],
            "trainer.strategy is megatron": trainer.strategy == "megatron",
        }
        for obstacle in filter(obstacles.get, obstacles):
            raise ConfigError(f"trainer.algorithm.opd.exact_kl needs one teacher beside the policy, and {obstacle}")


def reach_teachers(context: RunContext) -> dict[Role, ServedTeacher]:
    """The teachers that are behind a URL, once each has shown that it serves its model."""
    teachers = context.config.trainer.teacher.by_role()
    return {
        role: run_blocking(_reach(context, role, engine_url(teacher.server_url, "a teacher's server_url")))
        for role, teacher in teachers.items()
        if teacher.server_url
    }


def teachers_of(context: RunContext, learners: Mapping[Role, Any], served: Mapping[Role, Any]) -> Teachers | None:
    roles = context.config.trainer.teacher.by_role()
    return Teachers({role: served.get(role) or learners[role] for role in roles}) if roles else None


async def _reach(context: RunContext, role: Role, url: str) -> ServedTeacher:
    generator, model = context.config.generator, open_beside(context.config, role, context.model)
    timeout, pictures = generator.engine_timeout, model.vision.format if model.vision else None
    terms = Terms(model.path, 0, False, "", timeout, timeout, key_of_model="its model", pictures=pictures)
    try:
        listed = await Connection(url, api_key()).get("/v1/models", generator.engine_timeout)
        kind = next((kind for kind in CLIENTS.values() if kind.owner in _owners(listed)), None)
        if kind is None:
            raise Error("is not a server of `skyrl-train inference`, SGLang or vLLM")
        client = kind(url, api_key(), terms)
        await client.check_model()
    except Error as error:
        raise ConfigError(f"the teacher at {url} {error}") from error
    if client.owner != "skyrl" and generator.sampling_params.temperature != 1:
        raise ConfigError(f"the teacher at {url} scores at temperature 1, so generator.sampling_params needs that too")
    return ServedTeacher(ServerScorer(client, generator.batch_timeout))


def _owners(listed: Any) -> list[Any]:
    models = listed.get("data") if isinstance(listed, dict) else None
    return [model.get("owned_by") for model in models or () if isinstance(model, dict)][:1]
