"""The public surface is the one in surface.txt, so that a break shows as a diff."""

from pathlib import Path

import surface

from skyrl_gym import registry
from skyrl_gym.cli import app
from skyrl_gym.envs.registration import ENTRY_POINT_GROUP

PACKAGE = Path(__file__).parents[1]
SOURCE, LIST = PACKAGE / "skyrl_gym", PACKAGE / "tests" / "surface.txt"


def environments():
    for name, spec in sorted(registry.items()):
        if str(spec.entry_point).startswith("skyrl_gym."):  # not those that other packages offer
            yield f"{name} is {spec.entry_point}"
            yield from surface.keys(spec.load().settings_class, f"{name}.")


def listing():
    return surface.render(
        {
            "Names": surface.names(SOURCE),
            "Commands": surface.commands(app, "skyrl-gym"),
            "Environments and their settings": environments(),
            "Entry point groups": [ENTRY_POINT_GROUP],
            "Environment variables": surface.variables(SOURCE),
            "Extras": surface.extras(PACKAGE),
        }
    )


def test_the_surface_is_the_one_listed():
    changes = surface.changes(LIST, listing())
    assert not changes, f"{changes}\nIf this is meant, run bash scripts/write-surface.sh"


if __name__ == "__main__":
    LIST.write_text(listing())
