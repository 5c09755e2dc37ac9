"""Schedules a base model's samples. Tenants take turns to fill the free rows of the batch, one sample each."""

import functools

from tokenizers import Tokenizer

from tx.error import TxError
from tx.models.adapter import Adapter
from tx.models.decoder import Model
from tx.sampling.group import Group
from tx.sampling.params import SampleParams
from tx.sampling.sampler import Sampler
from tx.tinker.engine.context import EngineContext
from tx.tinker.engine.turns import Turns
from tx.tinker.store import queue
from tx.tinker.store.queue import Work


class SamplingLane:
    def __init__(self, context: EngineContext, model: Model) -> None:
        tokenizer = Tokenizer.from_file(str(model.architecture.folder / "tokenizer.json"))
        self._context = context
        self._sampler = Sampler(model, functools.partial(tokenizer.decode, skip_special_tokens=False), context.settings)
        self._adapter = functools.lru_cache(context.settings.max_lora_adapters)(self._read_adapter)
        self._begun: dict[str, tuple[Work, Group]] = {}
        self.turns = Turns()

    @property
    def busy(self) -> bool:
        return bool(self.turns or self._begun or len(self._sampler))

    def turn(self) -> None:
        """Starts waiting samples while there is room, decodes one token, and answers the finished requests."""
        for _ in range(self._context.settings.sample_max_num_sequences):
            if not self.turns or not self._admit(self.turns.first()):
                break  # nobody overtakes, so a long sample gets its room
        self._context.link.running(self._begun)
        if len(self._sampler):
            self._sampler.step()
        for work, group in list(self._begun.values()):
            if group.finished and not self.turns.is_head(work):
                del self._begun[work.id]
                if group.error is None:
                    self._context.answer(work, {"prompt_tokens": len(group.prompt)}, group.tensors())
                else:
                    self._context.fail(work, group.error)

    def stop_abandoned(self) -> None:
        """Stops the samples that have begun and were then cancelled. They leave the batch at the next turn."""
        if self._begun:
            with self._context.database.read() as session:
                wanted = queue.still_open(session, self._begun)
            for request_id in self._begun.keys() - wanted:
                self._begun[request_id][1].error = TxError("the request was cancelled")

    def _admit(self, work: Work) -> bool:
        self._context.link.running([work.id])
        if work.id not in self._begun:
            if not (tensors := self._context.tensors_of(work)):  # abandoned
                self.turns.remove(work)
                return True
            try:
                adapter = self._adapter(work.arguments["location"]) if work.arguments["location"] else None
                params = SampleParams(**work.arguments["params"])
                self._begun[work.id] = work, Group(adapter, tensors["prompt"], params, tensors.get("targets"))
            except Exception as error:
                self._context.fail(work, error)
                self.turns.remove(work)
                return True
        group = self._begun[work.id][1]
        if group.waiting and not self._sampler.admit(group):
            return False
        self.turns.served(work, whole=not group.waiting)  # so a tenant holds one prompt's KV at a time
        if not group.waiting:
            self.turns.remove(work)
        return True

    def _read_adapter(self, location: str) -> Adapter:
        return self._context.read_state(location, "the sampler's checkpoint").adapter
