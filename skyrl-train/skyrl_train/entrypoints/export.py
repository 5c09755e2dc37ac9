"""`export`: a checkpoint as a model that transformers loads, and with a model card on the Hugging Face hub."""

from pathlib import Path
from typing import Literal

from huggingface_hub import HfApi, ModelCardData
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from skyrl_train import storage
from skyrl_train.checkpoints.store import RunState, find_checkpoints, read_state, with_model_of
from skyrl_train.config.schema import from_mapping
from skyrl_train.error import CheckpointError, ConfigError, Error, first_line

_METHODS = {"rl": "reinforcement learning", "sft": "supervised fine-tuning", "dpo": "direct preference optimization"}


def export_checkpoint(
    checkpoint: Path,
    folder: Path,
    *,
    adapter: bool,
    base_model: str | None,
    dtype: Literal["float32", "bfloat16"] = "float32",
    push: str | None = None,
) -> None:
    checkpoint, folder = find_checkpoints(checkpoint)[-1], folder.expanduser().resolve()
    config = with_model_of(
        checkpoint, from_mapping({"trainer": {"device": "cpu", "policy": {"model": {"path": base_model}}}})
    )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CheckpointError(f"{folder} exists and is not an empty folder")
    if adapter and not config.trainer.policy.model.lora.rank:
        raise CheckpointError(f"{checkpoint} has no adapter: it was trained without LoRA")
    if adapter and dtype != "float32":
        raise ConfigError("--dtype is for a whole model; an adapter is always written in float32")
    try:
        validate_repo_id(push)
    except HFValidationError as error:
        raise ConfigError(f"--push: {error}") from error

    import torch  # it takes seconds to import

    from skyrl_train.models.saving import save_tokenizer
    from skyrl_train.setup.context import open_context
    from skyrl_train.setup.learners import build_plain

    context = open_context(config)
    learner = build_plain(context, "policy", trains=False)
    learner.load(checkpoint / "policy")
    with storage.write_folder(folder) as partial:
        learner.export_adapter(partial) if adapter else learner.export(partial, getattr(torch, dtype))
        save_tokenizer(partial, context.chat.tokenizer, context.chat.end_ids)
        card = _model_card(push or folder.name, context.model.path, read_state(checkpoint), adapter)
        (partial / "README.md").write_text(card, encoding="utf-8")
    if push is not None:
        _push(folder, push)


def _model_card(name: str, base: str, state: RunState, adapter: bool) -> str:
    """It says how the model was trained, and names no folder and no data, which may be private."""
    trainer, on_hub = from_mapping(state.settings).trainer, not Path(base).exists()
    data = ModelCardData(
        base_model=base if on_hub else None,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["skyrl", state.command],
    )
    facts = {
        "Base model": base if on_hub else Path(base).name,
        "Method": _METHODS[state.command] + (f" ({trainer.algorithm.preset})" if state.command == "rl" else ""),
        "Steps": state.step,
        "Rows a step": trainer.train_batch_size,
        "Learning rate": f"{trainer.policy.optimizer_config.lr:g}",
        "LoRA rank": trainer.policy.model.lora.rank or "none: every weight was trained",
    }
    lines = "\n".join(f"- {fact}: {value}" for fact, value in facts.items())
    return f"---\n{data.to_yaml()}\n---\n\n# {name}\n\nTrained with SkyRL.\n\n{lines}\n"


def _push(folder: Path, name: str) -> None:
    try:
        hub = HfApi()
        repository = hub.create_repo(name, private=True, exist_ok=True)
        hub.upload_folder(repo_id=repository.repo_id, folder_path=folder, commit_message="Upload a SkyRL export")
    except Exception as error:  # the hub's client raises those of its HTTP library too
        hint = " Pushing needs HF_TOKEN with write access." if isinstance(error, HfHubHTTPError) else ""
        raise Error(f"cannot push to {name}: {first_line(error)}.{hint} The model is whole in {folder}") from error
