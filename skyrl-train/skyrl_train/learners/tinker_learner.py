"""A learner whose adapter is on a Tinker server. The loss is computed here, so every one of ours works there."""

import itertools
import json
import logging
import shutil
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
from torch import Tensor

from skyrl_train.checkpoints.store import TINKER_FILE
from skyrl_train.checkpoints.tensors import as_os_error
from skyrl_train.compute import finished
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.error import CheckpointError, ModelError
from skyrl_train.learners.base import Example, ForwardOutput, Objective, Share
from skyrl_train.learners.losses import MiniBatchLoss, gives_gradient, metric_means, weights_of
from skyrl_train.models.anatomy import text_weights
from skyrl_train.models.cost import Cost
from skyrl_train.models.distributed import ALONE
from skyrl_train.models.loading import load_policy
from skyrl_train.models.lora import import_peft
from skyrl_train.models.saving import export_model
from skyrl_train.models.source import open_model
from skyrl_train.models.tinker_service import TinkerService
from skyrl_train.packing import TokenSequence

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
EXPORT_SECONDS = 3600  # that the server keeps a download, should we fail to delete it


class TinkerLearner:
    def __init__(self, service: TinkerService, rank: int, seed: int, optimizer: OptimizerConfig, cost: Cost) -> None:
        self._service, self._optimizer, self.cost, self.updates = service, optimizer, cost, 0
        self._has_gradient = False
        with service.asking("make an adapter"):
            # Without the unembedding, as here, so that a merged export keeps tied weights tied.
            making = service.client.create_lora_training_client(
                service.base_model, rank, seed % 2**31, train_unembed=False
            )
            self.client: Any = making.result(service.timeout)

    def forward(self, examples: Sequence[Example], temperature: float) -> ForwardOutput:
        """Scores every example on the server.

        The server has no temperature, so a config with any but 1 is refused at the start.
        """
        paths = _paths(examples)
        logprobs = self._run(self.client.forward, paths, torch.zeros(sum(map(len, examples))))
        return ForwardOutput([*logprobs.split([*map(len, examples)])], *self._work(paths, passes=1), entropy=None)

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> ForwardOutput:
        """Adds the gradient of our loss on the server.

        The server's loss is linear in the logprobs. With our loss's derivative as weights, it has our gradient.
        """
        needed = gives_gradient(examples, objective)
        share = Share(itertools.compress(examples, needed), weights=weights_of(examples, objective)[needed])
        loss, paths, zeros = MiniBatchLoss(share, objective), _paths(share), torch.zeros(sum(map(len, share)))
        if not paths:
            return ForwardOutput([None] * len(examples), 0, 0, entropy=None)
        logprobs = self._run(self.client.forward, paths, zeros).requires_grad_()
        figures = loss.figures(logprobs.detach()) if loss.needs_figures else None
        total = loss.over(torch.arange(len(logprobs)), figures, has_entropy=False)(logprobs, zeros, slice(None))
        self._run(self.client.forward_backward, paths, -torch.autograd.grad(total, logprobs)[0])
        self._has_gradient, scored = True, iter(logprobs.detach().split(loss.lengths.tolist()))
        scores = [next(scored) if each else None for each in needed]
        work, metrics = self._work(paths * 2, passes=1.5), metric_means([loss.metric_totals])
        return ForwardOutput(scores, *work, None, total.item(), loss.clipped, *metrics)

    def optim_step(self, lr: float) -> float | None:
        if not self._has_gradient:
            return 0.0
        config, self._has_gradient = self._optimizer, False
        params = self._service.sdk.AdamParams(
            learning_rate=lr,
            beta1=config.adam_betas[0],
            beta2=config.adam_betas[1],
            eps=1e-8,
            weight_decay=config.weight_decay,
            grad_clip_norm=config.max_grad_norm,
        )
        self.updates += 1  # first, since a step that we gave up waiting for may still be taken
        with self._service.asking("take a step"):
            metrics = self.client.optim_step(params).result(self._service.timeout).metrics
        return (metrics or {}).get("grad_norm:mean")

    def weights(self) -> Mapping[str, Tensor]:
        """Gives no weights, since none are here. The engine has the server copy them."""
        return {}

    def save(self, folder: Path, *, background: bool = False) -> Future[None]:
        with self._service.asking("save a checkpoint"):
            path = self.client.save_state(uuid.uuid4().hex).result(self._service.timeout).path
        folder.mkdir(parents=True, exist_ok=True)
        (folder / TINKER_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, "path": path}))
        return finished()

    def load(self, folder: Path) -> None:
        try:
            stored = json.loads((folder / TINKER_FILE).read_bytes())
            path, too_new = stored["path"], stored["format_version"] > FORMAT_VERSION
        except FileNotFoundError as error:
            raise CheckpointError(f"{folder} was not trained with trainer.strategy=tinker") from error
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"{folder / TINKER_FILE} is damaged") from error
        if too_new:
            raise CheckpointError(f"{folder / TINKER_FILE} is of a newer format; upgrade skyrl-train")
        with self._service.asking(f"load {path}"):
            loading = self._service.client.create_training_client_from_state_with_optimizer(path)
            client = loading.result(self._service.timeout)
        if (rank := client.get_info().lora_rank) != self.client.get_info().lora_rank:
            raise CheckpointError(f"{folder} has an adapter of rank {rank}; set trainer.policy.model.lora.rank to it")
        self.client = client

    def export(self, folder: Path) -> None:
        """Writes the merged model, or the adapter alone if its base cannot be loaded here."""
        peft = import_peft()
        with tempfile.TemporaryDirectory(dir=folder) as adapter, as_os_error():
            self._download(Path(adapter))
            try:
                base = open_model(self._service.base_model)
                model = load_policy(base.weights_path, torch.device("cpu"))
            except ModelError as error:
                logger.warning("the export holds the adapter alone: %s", error)
                shutil.copytree(adapter, folder, dirs_exist_ok=True)
                return
            merged = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
            export_model(folder, base.weights_path, base.config, text_weights(merged), ALONE)

    def _download(self, folder: Path) -> None:
        rest, timeout = self._service.rest(), self._service.timeout
        with self._service.asking("export the adapter"):
            path = self.client.save_weights_external(uuid.uuid4().hex, EXPORT_SECONDS).result(timeout).path
            for name, url in rest.get_external_weights_urls(path).result(timeout).urls.items():
                with httpx.stream("GET", url, timeout=timeout) as reply, (folder / Path(name).name).open("wb") as file:
                    file.writelines(reply.raise_for_status().iter_bytes())
            rest.delete_checkpoint_from_tinker_path(path).result(timeout)

    def _run(self, call: Any, paths: Sequence[TokenSequence], weights: Tensor) -> Tensor:
        """Makes a pass on the server, and returns the targets' logprobs, sequence after sequence."""
        sdk, data = self._service.sdk, []
        for path, own in zip(paths, weights.split([len(path.targets) for path in paths]), strict=True):
            ids, spread = np.array(path.ids[: path.targets[-1] + 1], np.int64), np.zeros(path.targets[-1], np.float32)
            spread[np.subtract(path.targets, 1)] = own.numpy()
            data.append(
                sdk.Datum(sdk.ModelInput.from_ints(ids[:-1].tolist()), {"target_tokens": ids[1:], "weights": spread})
            )
        with self._service.asking("run a batch"):
            outputs = call(data, "cross_entropy").result(self._service.timeout).loss_fn_outputs
        scores = (
            out["logprobs"].to_numpy()[np.subtract(path.targets, 1)] for path, out in zip(paths, outputs, strict=True)
        )
        return torch.from_numpy(np.concatenate([*scores]))

    def _work(self, paths: Sequence[TokenSequence], passes: float) -> tuple[int, int]:
        tokens = sum(path.targets[-1] for path in paths)
        return tokens, int(passes * self.cost.forward(tokens, tokens))


def _paths(examples: Sequence[Example]) -> list[TokenSequence]:
    return [path for example in examples for path in example.paths if len(path.targets)]
