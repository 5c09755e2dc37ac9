"""An adapter's training state, and the optimizer's parameters."""

from dataclasses import dataclass, field

from pydantic import BaseModel, ConfigDict, Field

from tx.models.adapter import Adapter, Tensors


class AdamParams(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    learning_rate: float = Field(default=1e-4, ge=0)
    beta1: float = Field(default=0.9, ge=0, lt=1)
    beta2: float = Field(default=0.95, ge=0, lt=1)
    eps: float = Field(default=1e-12, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)
    grad_clip_norm: float = Field(default=0.0, ge=0)  # 0: off


@dataclass
class TrainingState:
    """An adapter with its optimizer state and accumulated gradient.

    A tensor that is missing from a moment or the gradient is zero.
    """

    adapter: Adapter
    steps: int = 0
    first_moment: Tensors = field(default_factory=dict)
    second_moment: Tensors = field(default_factory=dict)
    gradient: Tensors = field(default_factory=dict)  # since the last step
    examples: int = 0  # behind that gradient
    course: str = ""  # for `tx train`: a digest of the batches that `steps` counts
