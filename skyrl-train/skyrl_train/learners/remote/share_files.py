"""Passes a mini-batch's shares to the ranks, and their scores back, through a folder that all nodes see.

So no rank relays another's share, and only rank 0 needs a port that the run can reach.
"""

import contextlib
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from skyrl_train import storage
from skyrl_train.error import ConfigError
from skyrl_train.learners.base import Share
from skyrl_train.learners.remote import wire

type Handout = dict[str, Any]  # JSON: the `folder`, and the `offsets` of the shares in its file

SHARES_FOLDER = ".shares"  # in the run's


@contextlib.contextmanager
def handed_out(run_folder: Path, shares: Sequence[Share], *, trains: bool) -> Iterator[Handout]:
    """Writes the shares end to end in one file, for the length of a block."""
    # A new name each time, since a network file system may answer with what a name held before.
    folder, offsets = run_folder.absolute() / SHARES_FOLDER / uuid.uuid4().hex, [0]
    try:
        with storage.reporting(folder):
            folder.mkdir(parents=True)
            with (folder / "shares").open("wb") as file:
                for share in shares:
                    if len(data := wire.encode_share(share, trains=trains)) > wire.MAX_SHARE_BYTES:
                        raise ConfigError("a replica's share is over 16 GiB; lower trainer.policy_mini_batch_size")
                    offsets.append(offsets[-1] + file.write(data))
        yield {"folder": str(folder), "offsets": offsets}
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def read_share(handout: Handout, replica: int) -> Share:
    start, stop = handout["offsets"][replica : replica + 2]
    with Path(handout["folder"], "shares").open("rb") as file:
        file.seek(start)
        return wire.decode_share(file.read(min(stop - start, wire.MAX_SHARE_BYTES)))


def write_scores(handout: Handout, replica: int, scores: dict[str, Tensor]) -> None:
    with storage.reporting(path := Path(handout["folder"], f"scores-{replica}")):
        path.write_bytes(wire.encode({}, scores))


def read_scores(handout: Handout) -> list[dict[str, Tensor]]:
    paths = (Path(handout["folder"], f"scores-{replica}") for replica in range(len(handout["offsets"]) - 1))
    return [wire.decode(path.read_bytes()).tensors for path in paths]
