"""Opens a training run's folder, and decides whether the run starts anew or resumes, and from where."""

import contextlib
import datetime
import hashlib
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from skyrl_train import storage
from skyrl_train.checkpoints.code_digests import changed_files
from skyrl_train.checkpoints.folders import ELSEWHERE, HOUSEKEEPING, START_ANEW, claim, folder_of
from skyrl_train.checkpoints.remote import RemoteCheckpoints, Uploads
from skyrl_train.checkpoints.store import STATE_FILE, Checkpoints, RunState, parse_state, read_state, step_of
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.files import stored_settings
from skyrl_train.config.schema import from_mapping
from skyrl_train.config.trees import flatten
from skyrl_train.error import CheckpointError

logger = logging.getLogger(__name__)

# Changing one of these gives another run.
_IDENTITY = (
    *(f"trainer.policy.model.{key}" for key in ("path", "lora.rank", "lora.alpha", "lora.target_modules")),
    *("trainer.policy.model.quantization", "trainer.seed", "environment.env_class"),
)
_EVALUATION = re.compile(r"data\.val_data|generator\.eval_.*")


@dataclass(frozen=True)
class RunFolder:
    path: Path
    exports: Path  # of single steps
    checkpoints: Checkpoints
    state: RunState  # that the run starts in
    resumes: Path | None  # the checkpoint that holds that state
    changed_code: str = ""  # the files that have changed since that checkpoint
    changed_settings: bool = False  # whether any has that bears on the curves

    @property
    def export(self) -> Path:
        return self.path / "export"

    def export_at(self, step: int) -> Path:
        return self.exports / f"global_step_{step}" / "policy"

    def at_last_checkpoint(self) -> "RunFolder":
        """The folder as a run would find it that started now."""
        if not (own := self.checkpoints.all()) or step_of(own[-1]) <= self.state.step:
            return self
        return replace(self, state=read_state(own[-1]), resumes=own[-1], changed_code="", changed_settings=False)


@contextlib.contextmanager
def open_run_folder(
    config: SkyRLConfig, command: str, fingerprint: str, size: int = 0, code: Mapping[str, str] | None = None
) -> Iterator[RunFolder]:
    """Opens the run's folder, finds where the run starts, and holds the folder's lock.

    All that it changes there is to fetch a newer remote checkpoint, of `size` bytes. `code` has the digests of
    the user's code.
    """
    path = folder_of(config, command).absolute()  # an environment may change the working folder
    url, keep = config.trainer.remote_ckpt_path, config.trainer.max_ckpts_to_keep
    uploads = None if url is None else Uploads(RemoteCheckpoints(url), path, keep)
    checkpoints = Checkpoints(path / "checkpoints", keep, size, uploads)
    fresh = RunState(command=command, settings=stored_settings(config), fingerprint=fingerprint)
    with claim(path, command):
        if uploads is not None:
            _catch_up(config, checkpoints, uploads, fresh)
        if not checkpoints.all() and (path / "export").exists():
            raise CheckpointError(f"{path} holds a trained model but no checkpoint to go on from; {ELSEWHERE}")
        (state, resumes), exports = _find_start(config, checkpoints, fresh), path / "exports"
        date = config.generator.chat_template_date or state.date or datetime.date.today()
        if config.trainer.export_path is not None:
            _claim_exports(exports := Path(config.trainer.export_path).expanduser().absolute(), path)
        if not checkpoints.all():
            checkpoints.check_room()
        elif uploads is None and storage.free_bytes(path) < size:  # it may have nothing left to save
            logger.warning(
                "%s has no room for another checkpoint of %.3g GB; free some before the next", path, size / 1e9
            )
        stored = read_state(resumes) if resumes is not None and checkpoints.all() else fresh
        if changed_code := changed_files(stored.code, code or {}):
            logger.warning(
                "the code in %s has changed since step %d. Any further steps use the new code, and the curves mark "
                "the place. %s",
                *(changed_code, stored.step, START_ANEW),
            )
        changed_settings = any(_bears_on_curves(key) for key in _changed_settings(stored, fresh))
        state = state.model_copy(update={"date": date, "code": dict(code or {})})
        with _uploading(checkpoints):
            yield RunFolder(path, exports, checkpoints, state, resumes, changed_code, changed_settings)


def _catch_up(config: SkyRLConfig, checkpoints: Checkpoints, uploads: Uploads, fresh: RunState) -> None:
    remote, own = uploads.remote, checkpoints.all()
    remote.check_writable()
    if not (steps := remote.steps()):
        return
    name, elsewhere = f"global_step_{steps[-1]}", "give this run another trainer.remote_ckpt_path"
    stored = parse_state(remote.read(steps[-1], STATE_FILE), f"{remote.url}/{name}")
    differences = _differences(stored, fresh) + [f"it is of {stored.command}"] * (stored.command != fresh.command)
    if differences:
        raise CheckpointError(f"{remote.url} holds another run ({'; '.join(differences)}); {elsewhere}")
    if config.trainer.resume_mode == "none":
        raise CheckpointError(f"{remote.url} holds checkpoints, and trainer.resume_mode is none; {elsewhere}")
    if own and (differences := _differences(read_state(own[-1]), fresh)):
        raise CheckpointError(f"{own[-1]} belongs to another run ({'; '.join(differences)}); {ELSEWHERE}")
    if not own or step_of(own[-1]) < steps[-1]:
        logger.info("fetching %s/%s", remote.url, name)
        checkpoints.check_room()
        remote.download(steps[-1], checkpoints.folder / name, checkpoints.folder.parent)


@contextlib.contextmanager
def _uploading(checkpoints: Checkpoints) -> Iterator[None]:
    """Uploads the run's last checkpoint however the block ends, and also one that an earlier run left."""
    if (uploads := checkpoints.uploads) is None:
        yield
        return
    if (own := checkpoints.all()) and step_of(own[-1]) not in uploads.remote.steps():
        uploads.start(step_of(own[-1]), own[-1])
    try:
        yield
    except BaseException:
        with contextlib.suppress(CheckpointError):  # it was logged, and must not hide why the run stopped
            uploads.finish()
        raise
    uploads.finish()


def _find_start(config: SkyRLConfig, checkpoints: Checkpoints, fresh: RunState) -> tuple[RunState, Path | None]:
    own = checkpoints.all()
    if config.trainer.resume_mode == "none" and own:
        raise CheckpointError(f"{checkpoints.folder} holds checkpoints, and trainer.resume_mode is none; {ELSEWHERE}")
    if config.trainer.resume_path is not None:
        start = Path(config.trainer.resume_path).expanduser().resolve()
        if not own:
            return _branch_off(read_state(start), fresh, start), start
        if start != own[-1].resolve() and read_state(own[-1]).started_from != str(start):
            raise CheckpointError(f"starting from {start} would overwrite the run up to {own[-1]}; {ELSEWHERE}")
        fresh = fresh.model_copy(update={"started_from": str(start)})
    return (_continue(read_state(own[-1]), fresh, own[-1]), own[-1]) if own else (fresh, None)


def _continue(stored: RunState, fresh: RunState, checkpoint: Path) -> RunState:
    if differences := _differences(stored, fresh):
        raise CheckpointError(f"{checkpoint} belongs to another run ({'; '.join(differences)}); {ELSEWHERE}")
    before, now = _settings_of(stored), _settings_of(fresh)
    schedules = any(now[f"trainer.{name}.optimizer_config.scheduler"] != "constant" for name in ("policy", "critic"))
    for key in _changed_settings(stored, fresh):
        change = f"{key} was {before.get(key)!r} up to step {stored.step}, and is {now.get(key)!r} from here on"
        if _EVALUATION.fullmatch(key):
            logger.warning("%s. The scores so far stay; `skyrl-train eval` scores a checkpoint anew", change)
        elif schedules and key in ("trainer.epochs", "trainer.max_training_steps"):
            logger.warning("%s, which moves the learning rate's schedule", change)
        elif _bears_on_curves(key):
            logger.warning("%s", change)
    started_from = fresh.started_from or stored.started_from
    return stored.model_copy(update={"settings": fresh.settings, "started_from": started_from})


def _changed_settings(stored: RunState, fresh: RunState) -> list[str]:
    before, now = _settings_of(stored), _settings_of(fresh)
    return sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))


def _bears_on_curves(key: str) -> bool:
    return bool(_EVALUATION.fullmatch(key)) or not HOUSEKEEPING.fullmatch(key) and key != "trainer.resume_path"


def _branch_off(stored: RunState, fresh: RunState, checkpoint: Path) -> RunState:
    if stored.command != fresh.command:
        raise CheckpointError(
            f"{checkpoint} is of {stored.command}, not {fresh.command}. To go on from its weights, set "
            "trainer.policy.model.path to that run's export/, or to what `skyrl-train export` makes of it"
        )
    update = {"settings": fresh.settings, "started_from": str(checkpoint)}
    if (last_step := _settings_of(fresh).get("trainer.max_training_steps")) and last_step <= stored.step:
        raise CheckpointError(f"{checkpoint} is at step {stored.step} already; raise trainer.max_training_steps")
    if differences := _differences(stored, fresh):
        logger.warning("the data starts from its beginning, as %s differs: %s", checkpoint, "; ".join(differences))
        return fresh.model_copy(update={**update, "step": stored.step})
    return stored.model_copy(update=update)


def _settings_of(state: RunState) -> dict[str, Any]:
    """A stored run's settings, with the defaults of keys that were added since."""
    return {key: value for key, value in flatten(stored_settings(from_mapping(state.settings))).items() if value != {}}


def _claim_exports(exports: Path, run: Path) -> None:
    """Marks the export folder as this run's, or refuses another run's.

    Scripts often share one export path, and a later run's exports would replace an earlier one's.
    """
    marker, owner = exports / ".run", hashlib.sha256(bytes(run.resolve())).hexdigest()
    with storage.reporting(exports):
        exports.mkdir(parents=True, exist_ok=True)
        if any(exports.glob("global_step_*")) and not (marker.is_file() and marker.read_text() == owner):
            raise CheckpointError(f"{exports} holds another run's exports; give this one another trainer.export_path")
        marker.write_text(owner)


def _differences(stored: RunState, fresh: RunState) -> list[str]:
    before, now = _settings_of(stored), _settings_of(fresh)
    found = [f"{key} was {before.get(key)!r}" for key in _IDENTITY if before.get(key) != now.get(key)]
    if (before.get("trainer.strategy") == "tinker") != (now.get("trainer.strategy") == "tinker"):
        found.append(f"trainer.strategy was {before.get('trainer.strategy')!r}")
    if stored.fingerprint != fresh.fingerprint:
        found.append("it was trained on other rows")
    return found
