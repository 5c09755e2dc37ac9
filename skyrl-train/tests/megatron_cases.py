"""What a rank does in the tests of Megatron-Core. The same calls go to the learners of one process."""

import importlib
from unittest import mock

import tiny
import torch

from skyrl_train import load_config
from skyrl_train.models.loading import import_bitsandbytes
from skyrl_train.models.stored_weights import StoredWeights
from skyrl_train.setup.context import open_context
from skyrl_train.setup.learners import build_learners, check_ranks

import_bitsandbytes()
PRELOAD = [  # or each case would import them again
    *("megatron_cases", "megatron.core.models.mimo.model.base", "peft.helpers"),
    *("megatron.core.models.gpt.experimental_attention_variant_module_specs", "numpy.ma"),
    "skyrl_train.learners.megatron.learner",
    *(f"transformers.models.{name}.modeling_{name}" for name in tiny.ARCHITECTURES),
]


def on_megatron(settings, calls):
    context = open_context(load_config([*settings, "trainer.strategy=megatron"]), ["ref", "critic"])
    if context.device.type == "cpu":
        importlib.import_module("megatron_on_cpu")
        torch.compiler.set_stance("force_eager")  # or each case would compile some of Megatron-Core's functions anew
    return _carry_out(context, torch.distributed.get_world_size(), calls)


def on_fsdp(settings, calls):
    return _carry_out(open_context(load_config(settings), ["ref", "critic"]), torch.distributed.get_world_size(), calls)


def in_one_process(settings, calls):
    return _carry_out(open_context(load_config(settings), ["ref", "critic"]), 1, calls)


def names_read(settings):
    """The tensors of the model's files that this rank touches."""
    with mock.patch.object(StoredWeights, "_read", autospec=True, side_effect=StoredWeights._read) as read:
        on_megatron(settings, [])
    return {call.args[1] for call in read.call_args_list}


def _carry_out(context, ranks, calls):
    """A call is a method's name, such as `forward` or `critic.forward`, and its arguments."""
    roles = ["policy", *(role for role in ("ref", "critic") if any(call[0].startswith(f"{role}.") for call in calls))]
    for role in roles:
        check_ranks(context.config, context.models, role, ranks)
    learners = build_learners(context, roles, ranks)
    results = []
    for name, *arguments in calls:
        role, _, method = name.rpartition(".")
        found = getattr(learners[role or "policy"], method)
        result = found(*arguments) if callable(found) else found
        result = result.result() if method == "save" else result
        results.append(
            {name: weight.cpu().clone() for name, weight in result.items()} if method == "weights" else result
        )
    return results
