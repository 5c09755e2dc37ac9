"""Tiny random models with a byte tokenizer, and the references that tests compare with."""

import numpy as np
import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tx.checkpoints.peft_files import peft_files
from tx.models.adapter import Adapter, LoraConfig, new_adapter
from tx.training.job import Job

VOCABULARY, END = 260, 257
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = dict(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=1024,
    initializer_range=0.15,
    eos_token_id=END,
    bos_token_id=None,
)
LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
MIXTURE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
HYBRID = dict(
    SHAPE,
    head_dim=16,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=8,
    linear_value_head_dim=12,
    rope_parameters=dict(rope_type="default", rope_theta=500.0, partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
)
VISION = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=32, num_position_embeddings=4)
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SHAPE, tie_word_embeddings=True, rope_parameters=dict(LLAMA3_ROPE)),
    "qwen2": lambda: transformers.Qwen2Config(**SHAPE),
    "qwen3": lambda: transformers.Qwen3Config(**SHAPE, head_dim=16, attention_bias=True),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(**SHAPE, **MIXTURE, head_dim=16, norm_topk_prob=True),
    # As released: inside the multimodal wrapper, and the smaller ones tied.
    "qwen3_5": lambda: transformers.Qwen3_5Config(
        text_config=HYBRID | dict(tie_word_embeddings=True), vision_config=dict(VISION), tie_word_embeddings=True
    ),
    "qwen3_5_moe": lambda: transformers.Qwen3_5MoeConfig(
        text_config=HYBRID | MIXTURE | dict(shared_expert_intermediate_size=20), vision_config=dict(VISION)
    ),
}


def class_for(config):
    wrapped = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM


def save_model(folder, config, **options):
    torch.manual_seed(0)
    model = class_for(config).from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # they begin so high that a state would be gone in a token or two
            weight.data = torch.linspace(-5, 0, len(weight))
        if weight.ndim == 1:  # norms begin as ones and biases as zeros, which would hide their absence
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, **options)
    core = Tokenizer(models.BPE({each: at for at, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def stock(folder, adapter_folder=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model if adapter_folder is None else peft.PeftModel.from_pretrained(model, adapter_folder, is_trainable=True)


def in_peft(architecture, adapter, folder):
    folder.mkdir(exist_ok=True)
    for name, data in peft_files(adapter, architecture, str(architecture.folder)).items():
        (folder / name).write_bytes(data)
    return stock(architecture.folder, folder)


def trainable(reference):
    return {name.replace(".default", ""): each for name, each in reference.named_parameters() if each.requires_grad}


def gradient_beside_pefts(architecture, job, reference, folder):
    """A job's gradient and the reference's, both in peft's layout."""

    def loaded(tensors):
        return trainable(in_peft(architecture, Adapter(job.adapter.config, tensors), folder))

    # peft fuses the experts' adapters into block-diagonal ones, whose other entries are not ours.
    used = {name: each.detach() for name, each in loaded({n: np.ones_like(t) for n, t in job.gradient.items()}).items()}
    assert sum(int(each.sum()) for each in used.values()) == sum(each.size for each in job.gradient.values())
    ours = {name: each.detach() for name, each in loaded(job.gradient).items()}
    return ours, {name: each.grad * used[name] for name, each in trainable(reference).items()}


def all_logprobs(model, tokens):
    return model(torch.tensor([list(map(int, tokens))])).logits[0].log_softmax(-1)


def next_logprobs(model, tokens):
    """Of each token after the first."""
    return all_logprobs(model, tokens[:-1])[range(len(tokens) - 1), list(map(int, tokens[1:]))]


def trained_adapter(architecture, rank, seed=0, **targets):
    """One whose B is not zero."""
    fresh, random = new_adapter(architecture, LoraConfig(rank=rank, **targets), seed), np.random.default_rng(seed)
    noise = {name: random.normal(0, 0.02, each.shape).astype(np.float32) for name, each in fresh.tensors.items()}
    return Adapter(fresh.config, {name: each + noise[name] for name, each in fresh.tensors.items()})


def sequences(*lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(0, 256, length).tolist() for length in lengths]


def job_of(adapter, batch, loss="cross_entropy", config=None, backward=True, **columns):
    data = {
        "lengths": np.array([len(each) - 1 for each in batch]),
        "tokens": np.concatenate([each[:-1] for each in batch]).astype(np.int32),
        "target_tokens": np.concatenate([each[1:] for each in batch]).astype(np.int32)[:, None],
    }
    columns = columns or {"weights": np.ones(len(data["tokens"]))}
    data |= {name: np.asarray(column, np.float32)[:, None] for name, column in columns.items()}
    return Job(adapter, data, loss, config or {}, backward=backward)


def finish(learner, *jobs):
    steps = []
    while waiting := [job for job in jobs if not job.finished]:
        steps.append(learner.step(waiting))
    return steps


def assert_close(ours, theirs, tolerance=1e-4):
    """Relative to the largest entry. Takes arrays, or dicts of them."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys() and theirs
        for name in theirs:
            assert_close(ours[name], theirs[name], tolerance)
        return
    theirs = theirs.detach().numpy() if isinstance(theirs, torch.Tensor) else np.asarray(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(), equal_nan=False)
