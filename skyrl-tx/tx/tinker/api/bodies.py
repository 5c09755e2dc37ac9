"""The JSON bodies of the SDK's requests. A field that is not here is refused by name."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from tx.tinker.store.checkpoints import NAME
from tx.training.state import AdamParams

MAX_METADATA_BYTES = 2**16
ID_PATTERN = r"^[A-Za-z0-9:_-]{1,100}$"


def _small(value: Any) -> Any:
    if (
        len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode()) > MAX_METADATA_BYTES
    ):  # half a surrogate pair fails too
        raise ValueError(f"it is over {MAX_METADATA_BYTES:,} bytes")
    return value


def _checkpoint_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise ValueError("a name is up to 200 letters, digits and _ . + = @ -, and starts with a letter, digit or _")
    return name


Id = Annotated[str, Field(pattern=ID_PATTERN)]
Text = Annotated[str, Field(max_length=1000)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Name = Annotated[str, AfterValidator(_checkpoint_name)]
Ttl = Annotated[int, Field(ge=1, le=100 * 365 * 24 * 3600)]
Metadata = Annotated[dict[str, Any], AfterValidator(_small)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())

    type: Text | None = None  # the SDK repeats the route's name


class CreateSession(Body):
    tags: list[Text] = Field(default=[], max_length=100)
    user_metadata: Metadata | None = None
    sdk_version: Text = ""
    display_name: Text | None = None


class Heartbeat(Body):
    session_id: Id


class Lora(Body):
    rank: int = Field(ge=1)
    seed: Seed | None = None
    train_unembed: bool = True
    train_mlp: bool = True
    train_attn: bool = True


class Optimizer(BaseModel):
    type: Literal["adamw"]


class NewRun(Body):
    session_id: Id
    model_seq_id: Count
    base_model: Text | None = None
    user_metadata: Metadata | None = None
    optimizer_config: Optimizer | None = None


class CreateModel(NewRun):
    lora_config: Lora


class LoadWeights(NewRun):
    path: Text
    optimizer: bool


class AboutRun(Body):
    model_id: Id


class Step(AboutRun):
    seq_id: Annotated[Count, Field(ge=1)]


class OptimStep(Step):
    adam_params: AdamParams


class Save(Step):
    ttl_seconds: Ttl | None = None


class SaveWeights(Save):
    path: Name
    overwrite: bool = False
    user_metadata: Metadata | None = None


class SaveForSampler(Save):
    path: Name | None = None
    sampling_session_seq_id: Count | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"
    user_metadata: Metadata | None = None


class SaveExternal(Save):
    path: Name
    age_encryption_recipients: list[Annotated[str, Field(max_length=4000)]] | None = Field(None, max_length=32)


class CreateSamplingSession(Body):
    session_id: Id
    sampling_session_seq_id: Count
    base_model: Text | None = None
    model_path: Text | None = None


class TextChunk(BaseModel):
    type: Literal["encoded_text"] = "encoded_text"
    tokens: list[Annotated[int, Field(ge=-(2**31), lt=2**31)]]


class Prompt(Body):
    chunks: list[TextChunk]


Stop = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[list[Stop], Field(max_length=64)]
TopK = Annotated[int, Field(ge=0, le=1024)]


class Sampling(Body):
    max_tokens: int | None = Field(None, ge=1)
    seed: Seed | None = None
    stop: Stop | Stops | Annotated[list[int], Field(max_length=64)] | None = None
    temperature: float = Field(1, ge=0)
    top_k: int = Field(-1, ge=-1)
    top_p: float = Field(1, gt=0, le=1)


class Draw(Body):
    num_samples: int = Field(1, ge=1, le=1024)
    sampling_params: Sampling
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: int | None = Field(default=None, ge=1)
    topk_prompt_logprobs: TopK = 0
    topk_sample_logprobs: TopK = 0
    record_stability_info: bool | None = None


class Targets(Body):
    """A matrix of token ids, dense or in compressed sparse rows."""

    data: list[Annotated[int, Field(ge=-(2**31), lt=2**31)]]
    dtype: Literal["int64"]
    shape: tuple[Count, Count]
    sparse_crow_indices: list[Count] | None = None
    sparse_col_indices: list[Count] | None = None


class Sample(Draw):
    prompt: Prompt
    target_prompt_logprobs: Targets | None = None
    sampling_session_id: Id | None = None
    seq_id: Count | None = None
    base_model: Text | None = None
    model_path: Text | None = None
    prompt_alt_tokens_k: Literal[0] = 0


class AboutRequest(Body):
    request_id: Id


class Retrieve(AboutRequest):
    allow_metadata_only: bool = False  # it allows, and does not ask


class AboutPath(Body):
    tinker_path: Text


class CopyWeights(Body):
    source_path: Text
    ttl_seconds: Ttl | None = None
    destination_project_id: Text | None = None
    session_id: Id | None = None
    model_seq_id: Count | None = None


class SetTtl(Body):
    ttl_seconds: Ttl | None
