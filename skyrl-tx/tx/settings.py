"""Every setting of `tx serve` and `tx train`. Each field is a flag."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class ComputeSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    dtype: Literal["auto", "float32", "bfloat16"] = Field("auto", description="auto: float32 on a CPU, else bfloat16.")
    tensor_parallel_size: int = Field(1, ge=1, description="Devices that each weight is split over.")
    data_parallel_size: int = Field(1, ge=1, description="Copies of the model that a micro-batch is split over.")
    shard_attention_heads: bool = Field(True, description="Split attention too; the KV heads must divide evenly.")
    gradient_checkpointing: bool = Field(False, description="Recompute each layer in the backward pass.")
    train_micro_batch_size: int = Field(0, ge=0, description="The most sequences in a micro-batch; 0: no limit.")
    train_micro_batch_tokens: int = Field(
        0, ge=0, description="The most tokens in a micro-batch; 0: 512 a copy on a CPU, else 8,192."
    )
    sample_max_num_sequences: int = Field(64, ge=1, description="The most sequences decoded at once.")
    sample_cache_tokens: int = Field(65536, ge=1, description="The most tokens in the KV cache.")
    max_lora_adapters: int = Field(8, ge=1, description="The most adapters in a batch, and in memory.")


class Settings(ComputeSettings):
    base_model: list[str] = Field(min_length=1, description="A name on the Hugging Face hub, or a folder. Repeatable.")
    state_dir: Path = Field(Path("tx-state"), description="Holds the database, live adapters and checkpoints.")
    host: str = Field("127.0.0.1", description="Any but a loopback address needs a key; see `tx keys add`.")
    port: int = Field(8000, ge=0, le=65535, description="0: any free one.")
    checkpoint_dir: str = Field("", description="A folder or fsspec URL for named checkpoints, if not the state's.")
    max_lora_rank: int = Field(128, ge=1, description="The highest rank of an adapter.")
    max_sequence_length: int = Field(0, ge=0, description="In tokens; 0: the model's context.")
    max_request_bytes: int = Field(32 * 2**20, ge=1024, description="The largest body, after decompression.")
    max_queue_depth: int = Field(4096, ge=1, description="The most unanswered requests of one key.")
    max_disk_bytes: int = Field(0, ge=0, description="Each key's quota for its runs and checkpoints; 0: none.")
    adapt_tied_unembedding: bool = Field(
        False, description="Let train_unembed adapt a tied unembedding, which the cookbook cannot merge."
    )
    loss_reduction: Literal["sum", "mean"] = Field(
        "sum", description="mean: divide each step's gradient by the number of its examples."
    )


class TrainSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = Field(description="A name on the Hugging Face hub, or a folder.")
    dataset: str = Field(description="A JSON Lines, JSON, Parquet or text file; a folder; or a name on the hub.")
    output_dir: Path = Field(description="Gets the adapter for peft, a checkpoint, and metrics.jsonl.")
    split: str = Field("train", description="Of the data set; a slice such as train[:100] works too.")
    loader: str = Field("tx.loaders.text", description="A function that makes examples of rows, as module.name.")
    batch_size: int = Field(8, ge=1, description="Examples a step.")
    epochs: int = Field(1, ge=1, description="Passes over the data.")
    max_training_steps: int = Field(0, ge=0, description="Stop after so many steps in all; 0: no limit.")
    learning_rate: float = Field(1e-4, gt=0, description="AdamW's, constant.")
    lora_rank: int = Field(32, ge=1, description="A loaded checkpoint must have the same.")
    seed: int = Field(0, ge=0, description="For the adapter and the order of the data.")
    ckpt_interval: int = Field(100, ge=1, description="Steps between checkpoints.")
    load_checkpoint_path: Path | None = Field(None, description="An earlier --output-dir, to go on from its last step.")
    tp_size: int = Field(1, ge=1, description="Devices that each weight is split over.")
    gradient_checkpointing: bool = Field(False, description="Recompute each layer in the backward pass.")
