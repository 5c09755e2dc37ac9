"""Launch scripts, experiments and generators as they are written for public SkyRL."""

import asyncio
import dataclasses
import json
import re
import subprocess
import sys

import pytest
from conftest import ENVS

from skyrl_train import SkyRLConfig, train
from skyrl_train.config.effects import readers
from skyrl_train.config.public_keys import RULES
from skyrl_train.entrypoints.main_base import BasePPOExp
from skyrl_train.error import ConfigError, TrainingError
from skyrl_train.generators.base import GeneratorInterface
from skyrl_train.generators.skyrl_gym_generator import SkyRLGymGenerator
from skyrl_train.methods.examples import length_penalty

SCRIPT = """
"$PYTHON" -m skyrl_train.entrypoints.main_base \
  data.train_data="['$DATA']" data.val_data="['$DATA']" \
  trainer.algorithm.advantage_estimator="grpo" trainer.policy.model.path="$MODEL" \
  trainer.placement.colocate_all=true trainer.strategy=fsdp2 \
  trainer.placement.policy_num_gpus_per_node=4 trainer.placement.ref_num_gpus_per_node=4 \
  generator.inference_engine.num_engines=4 generator.inference_engine.tensor_parallel_size=1 \
  trainer.epochs=1 trainer.eval_batch_size=1024 trainer.eval_before_train=true trainer.eval_interval=5 \
  trainer.update_epochs_per_batch=1 trainer.train_batch_size=4 trainer.policy_mini_batch_size=2 \
  trainer.micro_forward_batch_size_per_gpu=64 trainer.micro_train_batch_size_per_gpu=64 \
  trainer.ckpt_interval=10 trainer.max_prompt_length=512 generator.sampling_params.max_generate_length=8 \
  trainer.policy.optimizer_config.lr=1.0e-6 trainer.algorithm.use_kl_loss=true \
  trainer.critic.model.path="$MODEL" \
  generator.backend=vllm generator.run_engines_locally=true generator.weight_sync_backend=nccl \
  generator.async_engine=true generator.batched=true environment.env_class=gsm8k \
  generator.n_samples_per_prompt=5 generator.gpu_memory_utilization=0.8 \
  trainer.logger="console" trainer.project_name="gsm8k" trainer.run_name="gsm8k_test" \
  trainer.resume_mode=null trainer.ckpt_path="$OUT" "$@"
"""


@pytest.mark.slow
def test_a_launch_script(tiny_model, write_rows, tmp_path):
    rows = write_rows(
        [{"prompt": [{"role": "user", "content": "1 and 1? ####"}], "reward_spec": {"ground_truth": "2"}}] * 4
    )
    names = f"PYTHON={sys.executable} DATA={rows} MODEL={tiny_model()} OUT={tmp_path / 'out'}"

    def launch(*more):
        done = subprocess.run(["bash", "-c", names + SCRIPT, "-", *more], capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done

    assert (
        "# on Ray: policy node 0: 4 GPUs and 4 CPUs\n# the cluster must have 4 GPUs and 4 CPUs\n"
        in launch("trainer.device=cuda", "--dry-run").stdout
    )
    one_device = [
        "generator={backend: native, num_inference_engines: 1}",
        "trainer.placement.policy_num_gpus_per_node=null",
    ]
    done = launch(*one_device)
    assert (tmp_path / "out/checkpoints/global_step_1").is_dir()
    for key in (
        "num_engines is read as",
        "trainer.placement.colocate_all",
        "trainer.critic.model.path",
        "micro_train_batch_size",
    ):
        assert key in done.stderr


class Flat(GeneratorInterface):
    def __init__(self, config, tokenizer, engine):
        self.tokenizer, self.engine, self.logprobs = tokenizer, engine, True

    async def generate(self, input_batch):
        prompts = [
            self.tokenizer.apply_chat_template(each, add_generation_prompt=True, return_dict=False)
            for each in input_batch["prompts"]
        ]
        params = [dataclasses.replace(input_batch["sampling_params"], seed=seed) for seed in input_batch["seeds"]]
        samples = await asyncio.gather(*map(self.engine.sample, prompts, params))
        return {
            "prompt_token_ids": prompts,
            "response_ids": [sample.ids for sample in samples],
            "rewards": [self.tokenizer.decode(sample.ids).count("b") / 4 for sample in samples],
            "loss_masks": [[1] * len(sample.ids) for sample in samples],
            "stop_reasons": [sample.stop_reason for sample in samples],
            "rollout_logprobs": [sample.logprobs for sample in samples] if self.logprobs else None,
            "rollout_metrics": {"generate/step": input_batch["batch_metadata"].global_step},
        }


def test_a_users_generator_from_the_config_needs_no_environment(configure):
    own = [f"generator.generator_class={__file__}:Flat", "environment.env_class=null", "trainer.max_training_steps=20"]
    last = train(configure(*own)).metrics[-1]
    assert last["eval/all/avg_score"] == 1 and last["generate/step"] == 20 and last["policy/logprob_gap"] < 1e-5


def test_an_experiment_with_its_own_generator_and_rows(arguments, caplog):
    class Experiment(BasePPOExp):
        def get_generator(self, cfg, tokenizer, inference_engine_client):
            generator = Flat(cfg, tokenizer, inference_engine_client)
            generator.logprobs = False
            return generator

        def get_train_dataset(self):
            return [
                {"prompt": self.tokenizer.eos_token, "row": 0},
                ([{"role": "user", "content": "say"}], None, {}, "1"),
            ]

    result = Experiment(SkyRLConfig.from_cli_overrides([*arguments, "trainer.max_training_steps=20"])).run()
    assert result.metrics[-1]["eval/all/avg_score"] == 1 and "policy/logprob_gap" not in result.metrics[-1]
    assert caplog.text.count("the sampler cannot be checked") == 1
    with pytest.raises(TrainingError, match="needs the sampler's logprobs"):
        Experiment(
            SkyRLConfig.from_cli_overrides(
                [*arguments, "trainer.max_training_steps=21", "trainer.algorithm.preset=aipo"]
            )
        ).run()


def test_an_experiment_that_wraps_the_gym_generator(configure):
    class Generous(SkyRLGymGenerator):
        async def generate(self, input_batch):
            trajectories = await super().generate(input_batch)
            for trajectory in trajectories:
                trajectory.turns[-1].reward += 10
            return trajectories

    class Experiment(BasePPOExp):
        def get_generator(self, cfg, tokenizer, inference_engine_client):
            return Generous(
                generator_cfg=cfg.generator,
                skyrl_gym_cfg=cfg.environment.skyrl_gym,
                inference_engine_client=inference_engine_client,
                tokenizer=tokenizer,
                model_name=cfg.trainer.policy.model.path,
            )

    settings = configure(f"environment.env_class={ENVS}:Chatty").model_dump()
    settings["trainer"]["strategy"] = "fsdp"
    assert Experiment(SkyRLConfig.from_dict_config(settings)).run().metrics[-1]["reward/avg_raw_reward"] >= 10


MEGATRON = "trainer.policy.megatron_config"


@pytest.mark.parametrize(
    "setting",
    [
        *("trainer.remove_microbatch_padding=true", "trainer.log_path=/tmp/logs", "trainer.dump_data_batch=true"),
        *("generator.enable_http_endpoint=true", "generator.inference_engine.http_endpoint_port=8000"),
        *("trainer.policy.model.lora.init_method=kaiming", "trainer.policy.model.lora.dropout=0"),
        f"{MEGATRON}.optimizer_config_kwargs.optimizer_cpu_offload=true",
        f"{MEGATRON}.optimizer_config_kwargs.optimizer_offload_fraction=1.0",
        f"{MEGATRON}.optimizer_config_kwargs.overlap_cpu_optimizer_d2h_h2d=true",
        f"{MEGATRON}.optimizer_config_kwargs.use_precision_aware_optimizer=true",
        f"{MEGATRON}.transformer_config_kwargs.recompute_granularity=full",
        f"{MEGATRON}.ddp_config.overlap_grad_reduce=true",
        *("generator.inference_engine.max_num_batched_tokens=8192", "trainer.policy.use_torch_compile=false"),
        *("generator.sampling_params.repetition_penalty=1.0", "trainer.update_ref_every_epoch=false"),
    ],
)
def test_a_key_that_changes_no_mathematics_gets_a_notice(setting, caplog):
    assert SkyRLConfig.from_cli_overrides([setting]) == SkyRLConfig.from_cli_overrides([])
    assert f"passing over {setting.partition('=')[0]}: " in caplog.text


@pytest.mark.parametrize(
    "setting",
    [
        *("trainer.policy.model.lora.init_method=xavier", "trainer.policy.model.lora.dropout=0.1"),
        *("generator.sampling_params.repetition_penalty=1.1", "trainer.update_ref_every_epoch=true"),
        *(f"{MEGATRON}.optimizer_config_kwargs.adam_eps=0.1", "trainer.rope_scaling.factor=2"),
    ],
)
def test_a_key_whose_mathematics_we_lack_is_refused_with_the_reason(setting):
    with pytest.raises(ConfigError, match=f"(?i){setting} cannot be used: "):
        SkyRLConfig.from_cli_overrides([setting])


def test_no_rule_passes_over_a_key_of_ours():
    assert [key for key in readers() if any(re.fullmatch(rule.keys, key) and not rule.values for rule in RULES)] == []


def test_the_flat_keys_of_the_overlong_buffer_set_the_penalty():
    keys = ["trainer.algorithm.overlong_buffer_len=10", "trainer.algorithm.overlong_buffer_penalty_factor=0.5"]
    config = SkyRLConfig.from_cli_overrides([*keys, "generator.sampling_params.max_generate_length=100"])
    assert [length_penalty(length, config) for length in (90, 95, 100)] == [0, 0.25, 0.5]


def test_an_episode_as_one_assistant_message_is_sampled_and_trained_so(configure):
    one_message = [f"environment.env_class={ENVS}:Chatty", "generator.use_conversation_multi_turn=false"]
    settings = [*one_message, "+environment.skyrl_gym.Chatty.env_class=chatty", "trainer.max_training_steps=1"]
    result = train(configure(*settings))
    assert result.metrics[-1]["policy/logprob_gap"] < 1e-5 < result.metrics[-1]["policy/grad_norm"]
    for line in (result.folder / "dumped_evals/global_step_0_evals/Chatty.jsonl").read_text().splitlines():
        dump = json.loads(line)
        said = "".join(message["content"] for message in dump["messages"][1:-1])
        assert dump["output_response"].replace("<|im_end|>", "") == said and "turn 2" in said
    for conflict in ("generator.retokenize_chat_history=true", "generator.backend=openai"):
        with pytest.raises(ConfigError, match="use_conversation_multi_turn"):
            configure(*one_message, conflict)
