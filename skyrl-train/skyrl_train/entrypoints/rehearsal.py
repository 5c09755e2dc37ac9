"""The stages of `preflight` that use the model. Each returns what it found."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from skyrl_train import storage
from skyrl_train.assembly.engine_choices import engine_count
from skyrl_train.assembly.parts import Parts
from skyrl_train.assembly.placed_parts import PlacedParts
from skyrl_train.assembly.plan import Plan
from skyrl_train.assembly.roles import has_critic, has_reference
from skyrl_train.compute import compute
from skyrl_train.controller.examples import to_episode
from skyrl_train.controller.groups import GroupSource, describe_failures
from skyrl_train.controller.logprob_gap import GapAlarm
from skyrl_train.dataset.prompts import Prompts
from skyrl_train.error import TrainingError
from skyrl_train.generators.base import BatchMetadata
from skyrl_train.learners.base import Example, Objective
from skyrl_train.packing.tree import Path as TokenPath

REPLY_TOKENS = 32
LEARNING_RATE = 1e-4  # enough for one step to move the logprobs, so that an engine with old weights stands out


class Rehearsal:
    def __init__(self, plan: Plan[Prompts], parts: Parts, placed: PlacedParts) -> None:
        self._plan, self._parts, self._placed, self._config = plan, parts, placed, plan.config
        self._temperature, self._version = self._config.generator.sampling_params.temperature, 0

    async def start_learners(self) -> str:
        config, placed = self._config, self._placed
        self._learner = await compute(placed.learner, config.trainer.policy.optimizer_config)
        models = {"the policy": self._learner}
        if has_reference(config, "rl"):
            models["the reference"] = await compute(placed.reference, self._learner)
        if has_critic(config, "rl"):
            models["the critic"] = await compute(placed.critic)
        for model in models.values():
            await compute(model.forward, [Example([TokenPath([0, 1, 2], [1, 2])], torch.zeros(2))], 1.0)
        self._models = models  # kept, since the update must fit beside them
        return f"{', '.join(models)} loaded, and ran a pass on all ranks"

    async def start_engines(self) -> str:
        generator = self._config.generator
        self._engine = await compute(self._placed.engine, self._learner)
        self._sync = self._placed.weight_sync(self._learner, self._engine)
        sampling = generator.sampling_params
        short = sampling.model_copy(update={"max_generate_length": min(sampling.max_generate_length, REPLY_TOKENS)})
        player = self._placed.generator(self._plan.make_generator, self._engine)
        self._source = GroupSource(player, self._parts.chat, self._plan.training, short, 2, generator.batch_timeout)
        return f"{engine_count(generator)} {generator.backend}"

    async def publish(self) -> str:
        size = (await self._sync.publish(self._version)).get("sync/bytes")
        return "within this process" if size is None else f"{size / 1e6:.3g} MB"

    async def roll_out(self) -> str:
        """A row for each engine, as the router sends a group to one."""
        rows = range(min(engine_count(self._config.generator), len(self._plan.training)))
        groups = (await self._source.roll_out(rows, self._version, BatchMetadata(1, "train")))[0]
        if failures := describe_failures(groups):
            raise TrainingError(failures)
        trajectories = [trajectory for group in groups for trajectory in group.scored]
        self._examples = [to_episode(trajectory, self._config).example for trajectory in trajectories]
        return f"{len(trajectories)} episodes, with rewards such as {groups[0].rewards}"

    async def update(self) -> str:
        """It imitates the episodes, since their advantages may well be zero."""
        await self._engine.sleep()
        examples = [replace(example, advantages=torch.ones(len(example))) for example in self._examples]
        objective = Objective("cross_entropy", "token_mean", self._config.trainer.algorithm, self._temperature)
        await compute(self._learner.forward_backward, examples, objective)
        norm = await compute(self._learner.optim_step, LEARNING_RATE)
        if norm is None or not 0 < norm < torch.inf:
            raise TrainingError(f"the gradient's norm is {norm}")
        self._moved = (await self._logprobs() - self._sampled()).abs().mean().item()
        return f"gradient norm {norm:.3g}; peak memory {self._placed.peak_memory_gb():.3g} GB"

    async def wake(self) -> str:
        self._version += 1
        await self.publish()
        await self.roll_out()
        return "the engines sample again, with the new weights"

    async def compare(self) -> str:
        if (sampled := self._sampled()).isnan().any():
            return "not known, since the generator gives no rollout_logprobs"
        alarm = GapAlarm(self._config.trainer.logprob_gap, float32=self._parts.exact)
        gap = alarm.check(sampled, await self._logprobs())["policy/logprob_gap"]
        found = f"{gap:.2g}, where the update moved the logprobs by {self._moved:.2g}"
        if self._parts.exact and gap > max(self._moved / 4, 1e-4):
            raise TrainingError(f"{found}: the engines seem to have the old weights")
        return found

    async def save(self, folder: Path) -> str:
        with storage.write_folder(folder / "checkpoint") as partial:
            await compute(self._learner.save, partial / "policy")
        await compute(self._learner.load, folder / "checkpoint" / "policy")
        return f"{sum(path.stat().st_size for path in (folder / 'checkpoint').rglob('*')) / 1e9:.3g} GB, read back"

    def _sampled(self) -> Tensor:
        return torch.cat([each.sampler_logprobs for each in self._examples if each.sampler_logprobs is not None])

    async def _logprobs(self) -> Tensor:
        found = await compute(self._learner.forward, self._examples, self._temperature)
        return torch.cat([part for part in found.scores if part is not None])
