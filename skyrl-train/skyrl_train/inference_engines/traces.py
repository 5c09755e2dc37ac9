"""What a sampler can tell about how it drew a reply, so that the learner can replay it."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from skyrl_gym.rollout import Sample, Sampler, SamplingParams
from skyrl_train.packing import Experts, Support, common_length


@dataclass(frozen=True)
class Traces:
    """What is asked for beside a reply."""

    support: bool = False
    routes: bool = False

    def of(self, params: SamplingParams) -> "Traces":
        """Only a draw that is truncated, and not greedy, has a support worth sending."""
        truncated = params.temperature > 0 and (params.top_k is not None or params.top_p < 1)
        return replace(self, support=self.support and truncated)


NO_TRACES = Traces()


@dataclass(frozen=True)
class TracedSample(Sample):
    """A reply with its traces. If it has a support, each logprob is normalised over the token's own set."""

    support: Support | None = field(default=None, compare=False)
    routes: Experts | None = field(default=None, compare=False)  # up to the reply's last id but one
    routes_from: int = 0  # the context's position at which they start


def traced(sample: Sample, support: Support | None, routes: Experts | None) -> Sample:
    if support is None and routes is None:
        return sample
    return TracedSample(sample.ids, sample.logprobs, sample.versions, sample.stop_reason, support, routes)


def joined(first: Sample, second: Sample) -> Sample:
    """One reply from its start and its continuation. Each token keeps the traces of the request that drew it."""
    ids, logprobs, versions = first.ids + second.ids, first.logprobs + second.logprobs, first.versions + second.versions
    whole = Sample(ids, logprobs, versions, second.stop_reason)
    if not isinstance(first, TracedSample) or not isinstance(second, TracedSample):
        return whole
    support = first.support and second.support and Support.joined([first.support, second.support])
    if first.routes is None or second.routes is None:
        return traced(whole, support, None)
    return traced(whole, support, np.concatenate([first.routes, second.routes[len(first.routes) :]]))


class NewRoutesOnly:
    """Samples for one episode, and drops the routes that its last turn has, which would grow as the turns' square."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._known = sampler, np.empty(0, np.int64)

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        sample = await self._sampler.sample(prompt_ids, params)
        if not isinstance(sample, TracedSample) or sample.routes is None:
            return sample
        ids = np.array([*prompt_ids, *sample.ids], np.int64)
        start, self._known = common_length(self._known, ids[: len(prompt_ids)]), ids[:-1]
        return replace(sample, routes=sample.routes[start:].copy(), routes_from=start)


def encode_routes(routes: Experts) -> str:
    """As vLLM sends them: a `.npy` file in base64."""
    np.save(file := io.BytesIO(), routes, allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode()


def decode_routes(text: str) -> Experts:
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False).astype(np.int16)
