"""Stop strings, for a server that stops only at token ids."""

import bisect
from collections.abc import Sequence
from typing import Any

from skyrl_gym.rollout import Sample


def cut_at_stop(sample: Sample, stops: Sequence[str], tokenizer: Any) -> Sample:
    """Up to the token that completes the first stop string."""

    def stopped(length: int) -> bool:
        text = tokenizer.decode(sample.ids[:length], skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return any(stop in text for stop in stops)

    if not stops or not stopped(len(sample.ids)):
        return sample
    end = bisect.bisect_left(range(len(sample.ids)), True, key=stopped)
    return Sample(sample.ids[:end], sample.logprobs[:end], sample.versions[:end], "stop")
