"""A tiny random model of any type that transformers has, with its windows shorter than the tests' prompts."""

import tiny
import torch
from transformers import AutoConfig

from skyrl_train.models.loading import auto_classes, skeleton
from skyrl_train.models.lora import EXPERTS, _adaptable, _stacked_experts

_SMALL = {
    "vocab_size vocab_size_per_layer_input": 64,
    "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim lru_width": 64,
    "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size n_inner dff decoder_ffn_dim": 96,
    "dense_intermediate_size": 96,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers": 4,
    "num_attention_heads n_head n_heads decoder_attention_heads": 4,
    "max_position_embeddings n_positions": 512,
    "sliding_window sliding_window_size attention_chunk_size attention_window_size window_size": 6,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 32,
    "moe_shared_expert_intermediate_size": 32,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k moe_topk top_k_experts": 2,
    "n_group n_groups topk_group first_k_dense_replace mamba_n_groups": 1,
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_n_heads mamba_num_heads hidden_size_per_layer_input rotary_dim": 8,
    "mamba_d_state ssm_state_size mamba_chunk_size chunk_size index_topk": 8,
    "mamba_d_ssm": 128,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": tiny.EOS,
}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_GEMMA4 = {"global_head_dim": 32, "layer_types": ["sliding_attention", "full_attention"] * 2}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
_OWN = {  # what the defaults leave out, such as a second kind of layer
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {**_GEMMA4, "num_kv_shared_layers": 2, "final_logit_softcapping": 3.0},
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4},
    "mamba2": {"num_heads": 8, "state_size": 8},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "minicpm3": {"scale_emb": 1},  # or it is sure of every token, and its gradient is rounding alone
    "qwen4_exp_text": {f"indexer_{key}": size for key, size in _INDEXER.items()},
    "kimi_linear": {"num_experts_per_tok": 2},
    **dict.fromkeys(["inkling2_text", "inkling2_loop_text"], {"unpadded_vocab_size": 60}),
    "deepseek_v2": {"num_experts_per_tok": 2},
}
_TOWER = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
_TOWER |= {"num_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 2}


def config(model_type, **changes):
    """The type's own config, which for a multimodal model wraps the text's."""
    full = AutoConfig.for_model(model_type)
    if full.get_text_config() is full or "text_config" not in full.sub_configs:
        return _text_config(full, changes)
    towers = {
        name: {key: value for key, value in (tower.to_dict() | _TOWER).items() if hasattr(tower, key)}
        for name in full.sub_configs
        if name != "text_config" and (tower := getattr(full, name)) is not None
    }
    return type(full)(text_config=_text_config(full.text_config, changes).to_dict(), **towers)


def _text_config(full, changes):
    given = vars(full)
    keys = {key: size for names, size in _SMALL.items() for key in names.split() if given.get(key) is not None}
    keys |= {key: size for key, size in {"num_key_value_heads": 2, "head_dim": 16}.items() if key in given}
    if given.get("kv_lora_rank"):
        keys = {key: size for key, size in keys.items() if key != "head_dim"} | _LATENT | {"num_key_value_heads": 4}
    return type(full)(**keys | _OWN.get(full.model_type, {}) | changes)


def save(folder, model_type, **changes):
    """A multimodal model is saved with its towers, as on the hub."""
    torch.manual_seed(0)
    settings = config(model_type, **changes)
    kinds = auto_classes(settings)
    with torch.device("meta"):
        if kinds[-1].from_config(config(model_type, **changes)).num_parameters() > 5 * 10**7:
            raise ValueError("it does not shrink")
    model = kinds[-1].from_config(settings)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.dim() == 1 and tensor.is_floating_point():  # a norm of one or a bias of zero could hide a mistake
                tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def stock(folder):
    """The reference: transformers as it comes."""
    kind = auto_classes(AutoConfig.from_pretrained(folder))[0]
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


# The families that people train most, and the way that each takes. Those of a multimodal model come with its towers.
NAMED = {
    **dict.fromkeys(["gpt_oss", "gemma3", "gemma4", "deepseek_v3", "glm4_moe", "mistral"], "flat"),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen4_text", "nemotron_h", "lfm2"], "forked"),
}


def lora(model_type):
    """The settings for an adapter on all that can have one: recurrent layers and experts too."""
    model = skeleton(config(model_type))
    names = {name.rpartition(".")[2] for name in _adaptable(model)[0]}
    names |= {EXPERTS} if _stacked_experts(model) else set()
    return [f"trainer.policy.model.lora={{rank: 2, target_modules: [{', '.join(sorted(names))}]}}"]
