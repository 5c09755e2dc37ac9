"""The generator that runs skyrl-gym episodes."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from skyrl_gym.rollout import ChatFormat, EpisodeLimits, Sampler, Trajectory, run_episode
from skyrl_train.config.generator import GeneratorConfig
from skyrl_train.dataset.prompts import short_name
from skyrl_train.generators.base import GeneratorInput, GeneratorInterface
from skyrl_train.generators.samplers import Lockstep, Metered, Occupancy
from skyrl_train.inference_engines.traces import NewRoutesOnly

__all__ = ["SkyRLGymGenerator"]


def build_chat_format(config: GeneratorConfig, tokenizer: Any, end_ids: Collection[int] | None) -> ChatFormat:
    chat = ChatFormat(tokenizer, end_ids=end_ids, retokenize_chat_history=config.retokenize_chat_history)
    chat = chat if config.use_conversation_multi_turn else chat.in_one_message()
    return chat.with_template_kwargs(config.chat_template_kwargs, config.chat_template_date)


class SkyRLGymGenerator(GeneratorInterface):
    """Runs a skyrl-gym episode for each prompt.

    The arguments have public SkyRL's names. `model_name` is only kept, for subclasses.
    """

    def __init__(
        self,
        generator_cfg: GeneratorConfig,
        skyrl_gym_cfg: Mapping[str, Mapping[str, Any]],
        inference_engine_client: Sampler,
        tokenizer: Any,
        model_name: str | None = None,
    ) -> None:
        self.generator_cfg, self.skyrl_gym_cfg = generator_cfg, skyrl_gym_cfg
        self.inference_engine_client, self.tokenizer, self.model_name = inference_engine_client, tokenizer, model_name
        self.requests = Occupancy()
        self._chat = build_chat_format(generator_cfg, tokenizer, getattr(inference_engine_client, "end_ids", None))
        self._limits = EpisodeLimits(
            max_turns=generator_cfg.max_turns,
            max_input_length=generator_cfg.max_input_length,
            max_sequence_length=generator_cfg.max_sequence_length,
            env_timeout=generator_cfg.env_timeout,
            sample_timeout=generator_cfg.sample_timeout,
        )

    async def generate(self, input_batch: GeneratorInput) -> list[Trajectory]:
        episodes, sampler = len(input_batch["prompts"]), Metered(self.inference_engine_client, self.requests)
        lockstep = Lockstep(sampler, episodes)

        async def play(index: int) -> Trajectory:
            env_class = input_batch["env_classes"][index]
            try:
                return await run_episode(
                    env_class,
                    input_batch["prompts"][index],
                    sampler=NewRoutesOnly(lockstep.sampler_for(index) if self.generator_cfg.lockstep else sampler),
                    chat=self._chat,
                    params=replace(input_batch["sampling_params"], seed=input_batch["seeds"][index]),
                    extras=input_batch["env_extras"][index],
                    env_config=self.skyrl_gym_cfg.get(short_name(env_class), {}),
                    limits=self._limits,
                )
            finally:
                lockstep.finish()

        return await asyncio.gather(*map(play, range(episodes)))
