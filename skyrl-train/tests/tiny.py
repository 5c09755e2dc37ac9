"""Models small enough to train in a test, with a character-level tokenizer and a ChatML template."""

import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3_moe")
TOKENS = ["<unk>", "<|im_start|>", "<|im_end|>", *string.ascii_lowercase, *string.digits, *" \n.?"]
EOS = 2  # and the padding too, as in SmolLM2
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_OWN = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {
        "head_dim": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
}


def tokenizer():
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(TOKENS[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=TOKENS[EOS], pad_token=TOKENS[EOS], chat_template=CHATML
    )


def config(architecture="llama", **changes):
    settings = {
        "vocab_size": len(TOKENS),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": EOS,
        **_OWN.get(architecture, {}),
    }
    return AutoConfig.for_model(architecture, **settings | changes)


def save(folder, architecture="llama", seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config(architecture, **changes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms start at one and biases at zero, which would hide a mistake in them
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def stock(folder, dtype=torch.float32):
    """The reference: transformers as it comes."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def stock_logprobs(model, ids, targets, temperature=1.0):
    ids, targets = torch.tensor(ids), torch.tensor(list(targets), dtype=torch.int64)
    return (model(ids[None], use_cache=False).logits[0] / temperature).log_softmax(-1)[targets - 1, ids[targets]]
