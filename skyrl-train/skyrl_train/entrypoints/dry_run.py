"""What a training run would be, without loading a weight or writing a file."""

from typing import Any

from skyrl_train.assembly.checks import check_against_model
from skyrl_train.assembly.parts import Parts
from skyrl_train.assembly.placed_parts import check_placement
from skyrl_train.assembly.plan import Plan
from skyrl_train.assembly.roles import has_critic, has_reference
from skyrl_train.assembly.sizes import checkpoint_bytes, parameters
from skyrl_train.checkpoints.folders import folder_of
from skyrl_train.config.files import to_toml
from skyrl_train.config.schema import in_process
from skyrl_train.config.trainer import LoraConfig
from skyrl_train.inference_engines.native.kv_cache import kv_bytes_per_token
from skyrl_train.models.head import CHUNK_LOGITS

RUNTIME_BYTES = 1.0e9  # Python with torch and transformers loaded, or a CUDA context
SAMPLED_ROWS = 64


def describe(plan: Plan[Any]) -> str:
    """TOML that can be fed back, with the rest as comments."""
    parts = check_against_model(plan)
    if plan.config.trainer.strategy == "tinker":
        return f"{to_toml(plan.config, plan.command)}\n# the model is on the Tinker server, which was not asked"
    layout = check_placement(parts, plan.command)
    held, while_sampling, while_training = _memory(plan, parts, 1 if layout is None else layout.groups[0].ranks)
    peak = sum(held.values()) + max(sum(while_sampling.values()), sum(while_training.values()))
    lines = [
        f"run folder: {folder_of(plan.config, plan.command)}",
        f"rows: {len(plan.training)} to train on, {len(plan.validation)} to evaluate on",
        *([] if layout is None else [f"on Ray: {layout.describe(gpus=parts.device.type == 'cuda')}"]),
        f"a checkpoint takes {checkpoint_bytes(parts, plan.command) / 1e9:.3g} GB",
        f"estimated memory {'' if layout is None else 'of each rank '}on {parts.device.type}, in GB:",
        *(f"{size / 1e9:8.2f}  {name}" for name, size in (held | while_sampling | while_training).items()),
        f"{peak / 1e9:8.2f}  at the peak",
    ]
    if plan.command == "rl" and plan.config.generator.max_turns is None:
        lines.append("that is for episodes of one turn; set generator.max_turns to count more")
    if layout is not None and layout.colocated and plan.config.generator.backend != "native":
        share, stays = plan.config.generator.gpu_memory_utilization, sum(held.values()) / 1e9
        lines.append(f"{stays:.1f} GB stay while an engine takes {share:.0%} of the same GPU; both must fit")
    return "\n".join([to_toml(plan.config, plan.command), *(f"# {line}" for line in lines)])


def _memory(plan: Plan[Any], parts: Parts, ranks: int) -> tuple[dict[str, float], ...]:
    """As if all models were sharded over the policy's ranks, and no activation was. Engines elsewhere are left out."""
    trainer, generator, model = plan.config.trainer, plan.config.generator, parts.model.config
    weights, trained = parameters(parts.model, trainer.policy.model.lora)
    held: dict[str, float] = {"policy": 4 * weights, "gradients and optimizer": 12 * trained}
    if has_reference(plan.config, plan.command) and not parts.reference_is_free:
        held["reference"] = 4 * parameters(parts.source("ref"), LoraConfig())[0]
    if has_critic(plan.config, plan.command):
        critic_weights, critic_trained = parameters(parts.source("critic"), trainer.critic.model.lora)
        held["critic, with its optimizer"] = 4 * critic_weights + 12 * critic_trained
    held = {"runtime": RUNTIME_BYTES} | {name: size / ranks for name, size in held.items()}

    rows = [plan.training[index] for index in range(0, len(plan.training), -(-len(plan.training) // SAMPLED_ROWS))]
    prompt = max(len(parts.chat.encode(parts.chat.render(text))) for row in rows for text in plan.training.texts(row))
    replies, group, while_sampling = 0, 2 if plan.command == "dpo" else 1, dict[str, float]()
    batch = trainer.train_batch_size * group * prompt
    if plan.command == "rl":
        replies = generator.sampling_params.max_generate_length * (generator.max_turns or 1)
        batch = trainer.train_batch_size * (prompt + generator.n_samples_per_prompt * replies)
    if plan.command == "rl" and in_process(plan.config):
        evaluation = min(len(plan.validation), trainer.eval_batch_size) * (
            prompt + generator.eval_n_samples_per_prompt * replies
        )
        cached = min(parts.kv_tokens, max(batch, evaluation)) if parts.device.type == "cpu" else parts.kv_tokens
        copied = weights + model.tie_word_embeddings * model.vocab_size * model.hidden_size
        engine = held if trainer.max_staleness else while_sampling  # an asynchronous run's never sleeps
        engine["engine's weights"] = copied * parts.engine_dtype.itemsize
        engine["engine's KV cache"] = cached * kv_bytes_per_token(model, parts.engine_dtype)
    tokens = min(batch, max(prompt + replies, parts.execution.budget(parts.device, prompt + replies)))
    head = 4 * (3 * CHUNK_LOGITS + 3 * (trained == weights) * model.vocab_size * model.hidden_size)
    return held, while_sampling, {"activations, while training": tokens * _activation_bytes(parts, tokens) + head}


def _activation_bytes(parts: Parts, tokens: int) -> float:
    """What the backward pass needs kept of one token: the norms', attention's and the MLP's inputs."""
    model, execution = parts.model.config, parts.execution
    head_dim = getattr(model, "head_dim", None) or model.hidden_size // model.num_attention_heads
    attention = 2 * head_dim * (model.num_attention_heads + model.num_key_value_heads)
    mlp = (4 if parts.config.trainer.policy.model.lora.rank else 2) * model.intermediate_size
    if model.model_type == "qwen3_moe":
        mlp = model.num_experts_per_tok * (4 * model.moe_intermediate_size + 2 * model.hidden_size)
    layer = 4 * 4 * model.hidden_size + execution.dtype.itemsize * (attention + mlp)
    if execution.recomputes(parts.device, tokens):
        return 4 * model.hidden_size * model.num_hidden_layers + 2 * layer
    return layer * (model.num_hidden_layers + 1)
