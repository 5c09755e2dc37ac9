"""Tiny image-text models with their real processors, and stock transformers as the reference for pictures."""

import families
import numpy as np
import tiny
import torch
import transformers
from PIL import Image
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ("idefics3", "qwen3_vl", "qwen3_5", "gemma3")  # SmolVLM is an idefics3

_QWEN = {f"{name}_token": f"<|{name}_pad|>" for name in ("image", "video")}
_QWEN |= {f"vision_{name}_token": f"<|vision_{name}|>" for name in ("start", "end")}
_TOKENS = {
    "idefics3": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    | {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"}
    | {f"tile_{row}{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)},
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
}
_MARKS = {"idefics3": "<image>", "gemma3": "<start_of_image>"}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARK{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(seed, size=(48, 32)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


def _tokenizer(family):
    """Newlines merge, as Gemma's do with those that its processor puts around a picture."""
    words = [*tiny.TOKENS, "\n\n", "\n\n\n", "\n\n\n\n", *_TOKENS[family].values()]
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(r"\n{1,4}|."), "isolated"), decoders.Fuse()
    core.add_special_tokens(words[:3])
    template = _TEMPLATE.replace("MARK", _MARKS.get(family, "<|vision_start|><|image_pad|><|vision_end|>"))
    ends = dict.fromkeys(("eos_token", "pad_token"), words[tiny.EOS])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, extra_special_tokens=_TOKENS[family], **ends
    )


def _parts(family, tokenizer):
    """The config's keys beside the text's, the text's own changes, and the processor."""
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in _TOKENS[family]}
    tower = {"hidden_size": 32, "intermediate_size": 32}
    square = tower | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    common = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if family == "idefics3":
        pictures = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        keys = {"vision_config": square, "scale_factor": 2, "image_token_id": ids["image_token_id"], "pad_token_id": 0}
        return keys, {}, transformers.Idefics3Processor(pictures, image_seq_len=4, **common)
    if family == "gemma3":
        pictures = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        keys = {name.replace("_id", "_index"): each for name, each in ids.items()}
        keys |= {"vision_config": square, "mm_tokens_per_image": 4}
        return keys, {}, transformers.Gemma3Processor(pictures, image_seq_length=4, **common)
    pictures = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4, "num_position_embeddings": 16}
    tower |= {"deepstack_visual_indexes": [0, 1]} if family == "qwen3_vl" else {}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    rope["mrope_interleaved"] = True  # as released configs have it: transformers needs no telling, and SGLang does
    processor = transformers.Qwen3VLProcessor(pictures, video_processor=transformers.Qwen3VLVideoProcessor(), **common)
    return {"vision_config": tower, **ids}, {"rope_parameters": rope}, processor


def save(folder, family):
    torch.manual_seed(0)
    keys, text, processor = _parts(family, _tokenizer(family))
    full = transformers.AutoConfig.for_model(family)
    config = type(full)(text_config=families._text_config(full.text_config, text).to_dict(), **keys)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() == 1 or ".language_model." not in name and ".text_model." not in name:
                weight += 0.1 * torch.randn_like(weight)  # a projector may start at zero, and show nothing
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


class Stock:
    """transformers' model and processor as they come."""

    def __init__(self, folder):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )

    def inputs(self, messages):
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        parts = [part for one in messages if isinstance(one["content"], list) for part in one["content"]]
        pictures = [part["image"] for part in parts if part["type"] == "image"]
        return self.processor(
            text=[text], images=[pictures] if pictures else None, add_special_tokens=False, return_tensors="pt"
        )

    def logprobs(self, messages, reply_ids):
        inputs, reply = dict(self.inputs(messages)), torch.tensor([reply_ids])
        del inputs["attention_mask"]
        for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], reply * (name == "input_ids")], 1)[:, :-1]
        logits = self.model(**inputs, use_cache=False).logits[0, -len(reply_ids) :]
        return logits.log_softmax(-1)[range(len(reply_ids)), reply_ids]
