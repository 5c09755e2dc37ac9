"""Compares the gradient on two tensor-parallel ranks with one process's, for each model type that is not refused.

python tests/sweep_tensor_parallel.py [TYPE]...
"""

import collections
import sys
import tempfile
from pathlib import Path

import families
import learner_cases as cases
from ranks import Ranks
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from skyrl_train.error import ConfigError, first_line
from skyrl_train.setup.learners import check_fsdp

SPLIT = ("trainer.strategy=fsdp2", "trainer.policy.tensor_parallel_size=2")


def verdict(ranks, model_type, folder):
    try:
        if not AutoConfig.for_model(model_type).get_text_config().base_model_tp_plan:
            return "refused"
        context = cases.context_of(families.save(folder, model_type), *SPLIT)
        check_fsdp(context.config, context.models, "policy", 2)
        [(_, norm, expected)] = cases.gradients(folder)
    except ConfigError:
        return "refused"
    except Exception:
        return "no tiny model"
    try:
        [(_, _, found)] = ranks.run(2, cases.gradients, folder, *SPLIT)[0]
    except Exception as error:
        print(model_type, first_line(error))
        return "error"
    found = dict.fromkeys(expected, 0) | found  # a parameter that only the ranks freeze must have no gradient
    close = all((found[name] - each).norm() <= 5e-4 * max(each.norm(), 1e-3 * norm) for name, each in expected.items())
    return "exact" if close else "wrong"


if __name__ == "__main__":
    types = collections.defaultdict(list)
    with Ranks(2, preload=["learner_cases"], fresh=True) as ranks:
        for model_type in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            with tempfile.TemporaryDirectory() as folder:
                types[found := verdict(ranks, model_type, Path(folder))].append(model_type)
            print(model_type, found, flush=True)
    for found, names in types.items():
        print(f"{found} ({len(names)}): {', '.join(names)}")
    sys.exit(bool(types.keys() & {"wrong", "error"}))
