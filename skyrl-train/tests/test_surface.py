"""The public surface is the one in surface.txt, so that a break shows as a diff."""

from pathlib import Path

import surface

from skyrl_train import SkyRLConfig
from skyrl_train.algorithms.estimators import ESTIMATORS
from skyrl_train.algorithms.policy_loss import POLICY_LOSSES
from skyrl_train.entrypoints.cli import app
from skyrl_train.inference_engines.server.app import make_app
from skyrl_train.learners.remote.server import _app as make_trainer_app

PACKAGE = Path(__file__).parents[1]
SOURCE, LIST = PACKAGE / "skyrl_train", PACKAGE / "tests" / "surface.txt"


def built_in(registry):
    """Other tests register their own."""
    return sorted(name for name, (module, _) in registry._definitions.items() if module.startswith("skyrl_train."))


def listing():
    return surface.render(
        {
            "Names": surface.names(SOURCE),
            "Commands": surface.commands(app, "skyrl-train"),
            "Config keys": surface.keys(SkyRLConfig),
            "Advantage estimators": built_in(ESTIMATORS),
            "Policy losses": built_in(POLICY_LOSSES),
            "Routes of inference": surface.routes(make_app(None, None, None, model="", context=0, key=None)),
            "Routes of trainer": surface.routes(make_trainer_app(None, None, {})),
            "Extras": surface.extras(PACKAGE),
        }
    )


def test_the_surface_is_the_one_listed():
    changes = surface.changes(LIST, listing())
    assert not changes, f"{changes}\nIf this is meant, run bash scripts/write-surface.sh"


if __name__ == "__main__":
    LIST.write_text(listing())
