"""What a sampling request asks for."""

from pydantic import BaseModel, ConfigDict

STABILITY_TOKENS = 32  # of the sampler's likeliest, kept for `stable_reinforce`


class SampleParams(BaseModel):
    """The parameters of a sampling request. All are resolved, the seed too, so a rerun draws the same tokens."""

    model_config = ConfigDict(frozen=True)

    max_tokens: int
    seed: int
    num_samples: int = 1
    temperature: float = 1.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    scored_prompt_tokens: int = 0  # the last so many get logprobs
    topk_prompt_logprobs: int = 0
    topk_sample_logprobs: int = 0
    record_stability_info: bool = False
