"""What a rank does in the tests of Megatron-Core. The same calls go to the learners of one process."""

import importlib
from unittest import mock

import tiny
import torch

from skyrl_train import load_config
from skyrl_train.assembly.megatron_parts import MegatronParts
from skyrl_train.assembly.parts import Parts
from skyrl_train.models.stored_weights import StoredWeights

PRELOAD = [  # or each case would import them again
    *("megatron_cases", "megatron.core.models.mimo.model.base", "peft.helpers"),
    *("megatron.core.models.gpt.experimental_attention_variant_module_specs", "numpy.ma"),
    *(f"skyrl_train.learners.megatron.{name}" for name in ("learner", "critic")),
    *(f"transformers.models.{name}.modeling_{name}" for name in tiny.ARCHITECTURES),
]


def on_megatron(settings, calls):
    parts = Parts(load_config([*settings, "trainer.strategy=megatron"]))
    if parts.device.type == "cpu":
        importlib.import_module("megatron_on_cpu")
        torch.compiler.set_stance("force_eager")  # or each case would compile some of Megatron-Core's functions anew
    return _carry_out(MegatronParts(parts), parts.config.trainer, calls)


def in_one_process(settings, calls):
    parts = Parts(load_config(settings))
    return _carry_out(parts, parts.config.trainer, calls)


def names_read(settings):
    """The tensors of the model's files that this rank touches."""
    with mock.patch.object(StoredWeights, "_read", autospec=True, side_effect=StoredWeights._read) as read:
        on_megatron(settings, [])
    return {call.args[1] for call in read.call_args_list}


def _carry_out(maker, trainer, calls):
    """A call is a method's name, such as `forward` or `critic.forward`, and its arguments."""
    learners = {"": maker.learner(trainer.policy.optimizer_config)}
    makers = {"ref": lambda: maker.reference(learners[""]), "critic": maker.critic}
    results = []
    for name, *arguments in calls:
        role, _, method = name.rpartition(".")
        if role not in learners:
            learners[role] = makers[role]()
        found = getattr(learners[role], method)
        result = found(*arguments) if callable(found) else found
        results.append(
            {name: weight.cpu().clone() for name, weight in result.items()} if method == "weights" else result
        )
    return results
