"""A policy, reference or critic whose ranks are elsewhere."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from skyrl_train.learners.base import Example, Objective, Pass
from skyrl_train.learners.remote import wire
from skyrl_train.learners.remote.connection import Connection
from skyrl_train.models.cost import Cost
from skyrl_train.weight_sync.base import Message


class RemoteLearner:
    """Its weights never come here: `send` has the ranks pass them to the engines. They write their folders, too."""

    def __init__(self, connection: Connection, role: str, cost: Cost) -> None:
        self._connection, self._role, self.cost, self.updates = connection, role, cost, 0

    def forward(self, examples: Sequence[Example], temperature: float) -> Pass:
        return wire.unpack_pass(*self._call("forward", wire.pack_examples(examples), temperature=temperature))

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> Pass:
        named = wire.OBJECTIVE.dump_python(objective, mode="json")
        return wire.unpack_pass(*self._call("forward_backward", wire.pack_examples(examples), objective=named))

    def optim_step(self, lr: float) -> float | None:
        self.updates += 1  # if the call fails, some ranks may have stepped
        return self._call("optim_step", lr=lr)[0]

    def save(self, folder: Path) -> None:
        self._call("save", folder=str(folder.absolute()))

    def load(self, folder: Path) -> None:
        self._call("load", folder=str(folder.absolute()))

    def export(self, folder: Path) -> None:
        self._call("export", folder=str(folder.absolute()))

    def send(self, order: Message) -> Message:
        return self._call("send", order=order)[0]

    def _call(self, method: str, tensors: dict[str, Tensor] | None = None, **fields: Any) -> tuple[Any, Any]:
        reply = self._connection.call(method, tensors, role=self._role, **fields)
        self.updates = reply.fields["updates"]
        return reply.fields["answer"], reply.tensors
