"""Finding a checkpoint from outside its run, and the config that loads its policy."""

from pathlib import Path

from skyrl_train.checkpoints.store import STATE_FILE, TINKER_FILE, Checkpoints, read_state
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.layers import from_mapping
from skyrl_train.config.trees import merge, plain
from skyrl_train.error import CheckpointError


def find_checkpoints(path: Path) -> list[Path]:
    """Those of a run folder or of its `checkpoints/`, oldest first, or the one given."""
    path = path.expanduser()
    found = (
        [path] if (path / STATE_FILE).is_file() else Checkpoints(path / "checkpoints").all() or Checkpoints(path).all()
    )
    if not found:
        raise CheckpointError(f"{path} is neither a checkpoint nor a run folder that holds one")
    return found


def with_model_of(checkpoint: Path, config: SkyRLConfig) -> SkyRLConfig:
    """The config with the checkpoint's adapter, and unless it names its own, its base model and chat template."""
    if (checkpoint / "policy" / TINKER_FILE).exists():
        raise CheckpointError(
            f"the weights of {checkpoint} are on a Tinker server. Use the run's export/ as a model; "
            "trainer.hf_save_interval exports single steps"
        )
    stored, settings = from_mapping(read_state(checkpoint).settings), plain(config)
    model = stored.trainer.policy.model.model_dump() | {
        "path": config.trainer.policy.model.path or stored.trainer.policy.model.path
    }
    template = config.generator.chat_template or stored.generator.chat_template
    merge(settings, {"trainer": {"policy": {"model": model}}, "generator": {"chat_template": template}})
    return from_mapping(settings)
