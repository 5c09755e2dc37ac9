"""Every key takes effect, is translated with a notice, or is refused with the reason."""

import re
import sys

import pytest
import tiny
from conftest import ENVS

from skyrl_train import dpo, evaluate, load_config, sft, synthesize, train
from skyrl_train.config.effects import (
    check_effects,
    is_read_by,
    note_foreign_overrides,
    readers,
    refuse_foreign_overrides,
)
from skyrl_train.config.files import to_toml
from skyrl_train.config.generator import EngineKeys
from skyrl_train.config.placement import Parallelism
from skyrl_train.config.presets import PRESETS
from skyrl_train.config.section import Section
from skyrl_train.config.trees import look_up
from skyrl_train.error import ConfigError, TrainingError
from skyrl_train.setup import plan
from skyrl_train.tracking import services

ALGORITHM = "trainer.algorithm"
COMMANDS = ("rl", "sft", "dpo", "eval", "synthesize")


@pytest.fixture
def reads(monkeypatch):
    """The keys that code outside the config package reads, by the command that ran."""
    found, places, checked = {}, {}, plan.checked_config

    def note_places(section, prefix):
        places[id(section)] = prefix, section
        for name, value in section.__dict__.items():
            if isinstance(value, Section):
                note_places(value, f"{prefix}{name}.")

    def checked_config(command, settings):
        config = settings.model_copy(deep=True)  # default sections are shared, and each must have one place
        found["now"] = found.setdefault(command, set())
        note_places(config, "")
        return checked(command, config)

    def model_copy(self, **options):
        copy = copying(self, **options)
        if id(self) in places and not options.get("deep"):
            places[id(copy)] = places[id(self)][0], copy
        return copy

    def getattribute(self, name):
        caller = sys._getframe(1)
        module, is_property = caller.f_globals["__name__"], caller.f_code.co_name in (
            "uses_kl",
            "epoch_limit",
            "own_reduction",
            "by_role",
            "path_of",
            "learns_from_rewards",
        )
        if id(self) in places and module.startswith("skyrl_train") and (is_property or ".config." not in module):
            found["now"].add(places[id(self)][0] + name)
        return object.__getattribute__(self, name)

    copying = Section.model_copy
    monkeypatch.setattr(plan, "checked_config", checked_config)
    monkeypatch.setattr(Section, "model_copy", model_copy)
    monkeypatch.setattr(Section, "__getattribute__", getattribute)
    return found


def test_no_key_is_left_unread(reads, configure, tiny_model, tmp_path, write_rows, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(services._SERVICES, "tensorboard", lambda run, steps: run.name)
    monkeypatch.setattr(plan, "check_trackers", lambda config: None)
    lora = "{rank: 2, alpha: 4, target_modules: [q_proj]}"
    (tmp_path / "template.jinja").write_text(tiny.CHATML)
    usual = ["trainer.output_dir=null", "trainer.max_training_steps=1", "generator.chat_template=template.jinja"]
    usual += [f"trainer.policy.model.lora={lora}", "trainer.logger=tensorboard"]
    for variant in (
        "{preset: dapo, policy_loss_type: dual_clip, use_entropy_loss: true}",
        "{preset: cispo, use_kl_loss: true, kl_ctrl: {type: adaptive}}",
        "{preset: aipo, off_policy_correction: {tis_ratio_type: token, sequence_mask_metric: product}}",
        "{policy_loss_type: sapo, off_policy_correction: {tis_ratio_type: sequence, sequence_mask_metric: geometric}}",
        "{policy_loss_type: clip_cov}",
        "{policy_loss_type: kl_cov}",
        "{policy_loss_type: dppo}",
    ):
        run = train(
            configure(
                *usual,
                f"{ALGORITHM}={variant}",
                f"environment.env_class={ENVS}:Constant",
                "trainer.train_batch_size=6",
                "generator.sampling_params.stop=[a, b, c, d, e]",
            )
        )
    for mode in ("adaptive", "april"):
        train(
            configure(*usual, "trainer.max_staleness=1", f"trainer.asynchrony.mode={mode}", "trainer.set_aside_after=1")
        )
    train(
        configure(
            *usual, f"{ALGORITHM}.preset=ppo", f"trainer.critic.model.lora={lora}", "trainer.max_training_steps=2"
        )
    )
    train(configure(*usual, f"trainer.teacher.model={tiny_model(seed=1)}", f"{ALGORITHM}.opd.use_task_reward=true"))
    rows = write_rows([{"prompt": "q", "completion": "a", "chosen": "a", "rejected": "b"}])
    for method in (sft, dpo):
        method(configure(*usual, f"data.train_data={rows}", f"data.val_data={rows}", "trainer.max_training_steps=2"))
    synthesize(configure(*usual, "data.min_reward=0"))
    evaluate(configure(*usual))
    evaluate(configure(*usual, f"trainer.eval_checkpoints={run.folder}"))
    monkeypatch.setattr("skyrl_train.inference_engines.endpoint.Endpoint._post", None)  # no request is made
    for command in (evaluate, synthesize):
        remote = ["generator={backend: openai, endpoint: {url: 'http://127.0.0.1/v1'}, kv_cache_tokens: null}"]
        with pytest.raises(TrainingError):
            command(configure("trainer.output_dir=null", "trainer.device=auto", *remote))

    tested_elsewhere = {
        f"{ALGORITHM}.preset",  # it sets other keys
        f"{ALGORITHM}.params",  # plug-ins read it
        "trainer.project_name",  # the real trackers do
        *("trainer.tinker.base_url", "trainer.tinker.timeout"),  # test_tinker.py has a server for them
    }
    in_other_processes = (  # the tests of ranks, engines and Ray set these
        rf"trainer\.(placement\..*|\w+\.({'|'.join(Parallelism.model_fields)}).*)"
        rf"|generator\.({'|'.join(EngineKeys.model_fields)})"
    )
    tested_elsewhere |= {key for key in readers() if re.fullmatch(in_other_processes, key)}
    for command in COMMANDS:
        claimed = {key for key in readers() if is_read_by(command, key)} - tested_elsewhere
        if command == "eval":  # these are the defaults of their eval_ twins
            claimed = {key for key in claimed if not key.startswith("generator.sampling_params")}
        assert claimed - reads[command] == set(), command
    assert [key for key in readers() if not any(is_read_by(command, key) for command in COMMANDS)] == []


OURS = {
    **{"data.train_data": "['a']", "data.val_data": "['b']", "environment.env_class": "gsm8k"},
    **{f"trainer.{key}": "4" for key in ("seed", "epochs", "max_training_steps", "train_batch_size")},
    **{f"trainer.{key}": "4" for key in ("policy_mini_batch_size", "update_epochs_per_batch", "max_prompt_length")},
    "trainer.ckpt_in_background": "false",
    **{f"trainer.{key}": "4" for key in ("eval_batch_size", "eval_interval", "ckpt_interval", "max_ckpts_to_keep")},
    **{f"trainer.{key}": "a" for key in ("output_dir", "export_path", "project_name", "run_name", "ref.model.path")},
    **{"trainer.eval_before_train": "false", "trainer.gradient_checkpointing": "true", "trainer.resume_mode": "none"},
    **{"trainer.strategy": "megatron", "trainer.max_staleness": "1", "trainer.placement.colocate_all": "true"},
    **{
        f"trainer.placement.{model}_num_{what}": "2"
        for model in ("policy", "ref", "critic")
        for what in ("nodes", "gpus_per_node")
    },
    **{f"trainer.{model}.sequence_parallel_size": "2" for model in ("policy", "ref", "critic")},
    **{
        f"trainer.policy.megatron_config.{kind}_parallel_size": "2"
        for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
    },
    **{f"generator.{key}": "2" for key in ("num_inference_engines", "inference_engine_tensor_parallel_size")},
    **{"generator.backend": "vllm", "generator.gpu_memory_utilization": "0.5"},
    **{"generator.remote_inference_engine_urls": "['a:1']", "generator.engine_init_kwargs": "{swap_space: 4}"},
    **{"trainer.hf_save_interval": "4", "trainer.logger": "wandb", "generator.model_dtype": "bfloat16"},
    **{
        f"trainer.{model}.{key}": "4"
        for model in ("policy", "critic")
        for key in ("model.path", "model.lora.rank", "model.lora.alpha", "optimizer_config.lr")
        + ("optimizer_config.max_grad_norm", "optimizer_config.weight_decay")
    },
    **{f"{ALGORITHM}.{key}": "0.5" for key in ("kl_loss_coef", "eps_clip_low", "eps_clip_high")},
    **{f"{ALGORITHM}.{key}": "true" for key in ("use_kl_loss", "use_kl_in_reward")},
    **{f"{ALGORITHM}.advantage_estimator": "rloo", f"{ALGORITHM}.policy_loss_type": "gspo"},
    **{f"{ALGORITHM}.loss_reduction": "sequence_mean", f"{ALGORITHM}.grpo_norm_by_std": "false"},
    **{f"{ALGORITHM}.dynamic_sampling.type": "filter", f"{ALGORITHM}.off_policy_correction.tis_ratio_type": "token"},
    **{f"generator.{key}": "4" for key in ("n_samples_per_prompt", "eval_n_samples_per_prompt", "max_turns")},
    **{f"generator.{key}": "true" for key in ("step_wise_trajectories", "apply_overlong_filtering")},
    **{f"generator.{key}": "true" for key in ("zero_reward_on_non_stop", "retokenize_chat_history")},
    **{"generator.max_input_length": "4", "generator.chat_template": "a.jinja"},
    **{
        f"generator.{phase}sampling_params.{key}": value
        for phase in ("", "eval_")
        for key, value in {
            "max_generate_length": "4",
            "temperature": "0.5",
            "top_p": "0.5",
            "top_k": "4",
            "stop": "['a']",
        }.items()
    },
}
NOTICED = [
    *("trainer.ckpt_path=a", "trainer.strategy=fsdp", "trainer.resume_mode=null"),
    *(f"trainer.micro_{kind}_batch_size_per_gpu=4" for kind in ("train", "forward")),
    *("trainer.fully_async.max_staleness_steps=1", "generator.engine_init_kwargs.max_model_len=9"),
    *("generator.inference_engine.num_engines=2", "generator.inference_engine.tensor_parallel_size=2"),
    *("generator.run_engines_locally=true", "generator.batched=true"),
    *("generator.weight_sync_backend=nccl", "generator.async_engine=true"),
    "generator.chat_template.name_or_path=qwen3_without_thinking",
    *("trainer.policy.optimizer_config.scheduler=constant_with_warmup", f"{ALGORITHM}.use_tis=true"),
    *("trainer.policy.model.lora.target_modules=all-linear", "environment.skyrl_gym.max_env_workers=16"),
]
REFUSED = [
    "trainer.ref.optimizer_config.lr=1",
    "trainer.ref.model.lora.rank=4",
    f"{ALGORITHM}.dynamic_sampling.type=replace",
]


def test_public_keys_that_are_ours_arrive_without_a_word(caplog):
    defaults = load_config().model_dump()
    for key, value in OURS.items():
        assert look_up(load_config([f"{key}={value}"]).model_dump(), key) != look_up(defaults, key)
        assert is_read_by("rl", key)
    assert not caplog.text


@pytest.mark.parametrize("setting", NOTICED)
def test_public_keys_that_are_translated_get_a_notice(caplog, setting):
    load_config([setting])
    assert re.search(re.escape(setting.partition("=")[0]) + r".*: \w", caplog.text)


@pytest.mark.parametrize("setting", REFUSED)
def test_public_keys_that_cannot_work_are_refused(setting):
    with pytest.raises(ConfigError, match=re.escape(setting.partition("=")[0]) + r".* cannot be used: \w"):
        load_config([setting])


def test_translations():
    config = load_config(
        [
            "trainer.ckpt_path=a",
            "generator.inference_engine={backend: vllm, model_dtype: bfloat16}",
            "generator.chat_template={source: file, name_or_path: t.jinja}",
        ]
    )
    assert (config.trainer.output_dir, config.generator.backend, config.generator.model_dtype) == (
        "a",
        "vllm",
        "bfloat16",
    )
    assert config.generator.chat_template == "t.jinja"


@pytest.mark.parametrize(
    "setting",
    [
        *(f"{ALGORITHM}.{key}=0.5" for key in ("kl_loss_coef", "gamma", "lambd", "entropy_loss_coef", "sapo.tau_pos")),
        *(f"{ALGORITHM}.{key}=9" for key in ("cispo_cap", "max_seq_len", "overlong_buffer.len", "params.mine")),
        *("trainer.policy.sequence_parallel_size=2", "trainer.policy.megatron_config.context_parallel_size=2"),
        *("trainer.placement.policy_num_nodes=2", "generator.engine_python=a"),
        *("generator.engine_timeout=1", "trainer.placement.start_timeout=1", "trainer.placement.call_timeout=1"),
        *("trainer.asynchrony.mode=april", "generator.gpu_memory_utilization=0.5"),
        *("trainer.critic.optimizer_config.lr=1", "trainer.ref.model.path=a", "trainer.policy.model.lora.alpha=8"),
        *(
            "generator.eval_sampling_params.top_p=0.5",
            "trainer.project_name=a",
            f"{ALGORITHM}.off_policy_correction.geo_mask_high=2",
        ),
    ],
)
def test_a_key_that_the_other_settings_leave_idle_is_refused(setting):
    with pytest.raises(
        ConfigError, match=setting.partition("=")[0].removesuffix(".mine") + " would have no effect, since"
    ):
        check_effects(load_config([setting]), "rl")


@pytest.mark.parametrize(("role", "use"), [("ref", "use_kl_loss=true"), ("critic", "preset=ppo")])
def test_ranks_for_a_model_that_the_run_lacks_are_refused(role, use):
    key = f"trainer.placement.{role}_num_gpus_per_node"
    ranks = ["trainer.placement.policy_num_gpus_per_node=1", f"{key}=1"]
    check_effects(load_config([*ranks, f"{ALGORITHM}.{use}"]), "rl")
    with pytest.raises(ConfigError, match=f"{key} would have no effect, since"):
        check_effects(load_config(ranks), "rl")
    with pytest.raises(ConfigError, match=f"{key} would have no effect: .*not by sft"):
        refuse_foreign_overrides("sft", {key})


def test_eval_takes_the_time_that_its_engines_have_to_start(caplog):
    refuse_foreign_overrides("eval", {"trainer.placement.start_timeout"})
    check_effects(load_config(["generator.backend=sglang", "trainer.placement.start_timeout=9"]), "eval")
    assert not caplog.text


def test_a_server_names_the_overrides_that_it_does_not_read(caplog):
    for server in ("inference", "trainer"):
        note_foreign_overrides(server, {"trainer.policy.model.path", "trainer.seed", "generator.max_num_seqs"})
    assert caplog.messages == [
        "passing over trainer.seed: inference does not read them",
        "passing over generator.max_num_seqs: trainer does not read them",
    ]


def test_another_commands_key_is_refused_as_an_override_and_noticed_in_a_file(caplog):
    with pytest.raises(ConfigError, match="not by eval; set generator.eval_sampling_params.temperature"):
        refuse_foreign_overrides("eval", {"generator.sampling_params.temperature"})
    check_effects(load_config(["generator.n_samples_per_prompt=3"]), "sft")
    assert "passing over generator.n_samples_per_prompt: sft does not read" in caplog.text


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_on_a_stored_config_equals_the_preset_alone(tmp_path, preset, caplog):
    (tmp_path / "dapo.toml").write_text(to_toml(load_config([f"{ALGORITHM}.preset=dapo"]), "rl"))
    config = load_config([f"@{tmp_path / 'dapo.toml'}", f"{ALGORITHM}.preset={preset}"])
    assert config == load_config([f"{ALGORITHM}.preset={preset}"])
    assert all(look_up(config.model_dump(), key) == value for key, value in PRESETS[preset].items())
    check_effects(config, "rl")
    assert not caplog.text


def test_a_key_beside_a_preset_wins_in_any_order():
    assert (
        load_config([f"{ALGORITHM}.eps_clip_high=0.5", f"{ALGORITHM}.preset=dapo"]).trainer.algorithm.eps_clip_high
        == 0.5
    )
