"""`export`: a checkpoint as a model that transformers loads."""

from pathlib import Path

from skyrl_train import storage
from skyrl_train.checkpoints.store import find_checkpoints, with_model_of
from skyrl_train.config.schema import from_mapping
from skyrl_train.error import CheckpointError


def export_checkpoint(checkpoint: Path, folder: Path, *, adapter: bool, base_model: str | None) -> None:
    checkpoint, folder = find_checkpoints(checkpoint)[-1], folder.expanduser().resolve()
    config = with_model_of(
        checkpoint, from_mapping({"trainer": {"device": "cpu", "policy": {"model": {"path": base_model}}}})
    )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CheckpointError(f"{folder} exists and is not an empty folder")
    if adapter and not config.trainer.policy.model.lora.rank:
        raise CheckpointError(f"{checkpoint} has no adapter: it was trained without LoRA")

    from skyrl_train.setup.context import open_context  # torch takes seconds to import
    from skyrl_train.setup.learners import build_plain

    context = open_context(config)
    learner = build_plain(context, "policy", trains=False)
    learner.load(checkpoint / "policy")
    with storage.write_folder(folder) as partial:
        (learner.export_adapter if adapter else learner.export)(partial)
        context.chat.tokenizer.save_pretrained(partial)
