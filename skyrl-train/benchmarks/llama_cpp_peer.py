"""llama.cpp's own benchmark of batched decoding, on our model in float32.

It does less than the other sides: it feeds random tokens instead of drawing them, and all replies share one prompt.
"""

import json
import subprocess
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from workloads import MODEL


def write_gguf(path: Path) -> None:
    """For timing only: it has no tokenizer, and its heads are not permuted for llama.cpp's rotation."""
    import gguf

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds_of_llama_cpp(program: str, folder: Path, prompt: int, replies: int, tokens: int) -> float:
    write_gguf(model := folder / "model.gguf")
    words = ["-m", model, "-npp", prompt, "-ntg", tokens, "-npl", replies, "-pps", "-c", replies * 256]
    words += ["-t", torch.get_num_threads(), "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--output-format", "jsonl"]
    printed = subprocess.run([program, *map(str, words)], capture_output=True, text=True, check=True).stdout
    return json.loads(printed.strip().splitlines()[-1])["t"]
