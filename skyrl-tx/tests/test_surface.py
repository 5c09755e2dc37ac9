"""The public surface is the one in surface.txt, so that a break shows as a diff."""

from pathlib import Path

import surface
from tx.run.cli import app
from tx.tinker.api.app import create_app
from tx.training.losses import LOSSES

PACKAGE = Path(__file__).parents[1]
SOURCE, LIST = PACKAGE / "tx", PACKAGE / "tests" / "surface.txt"


def listing():
    return surface.render(
        {
            "Names": surface.names(SOURCE),
            "Commands, whose flags are the settings": surface.commands(app, "tx"),
            "Environment variables": surface.variables(SOURCE),
            "Losses": sorted(LOSSES),
            "Routes": surface.routes(create_app(None)),
            "Extras": surface.extras(PACKAGE),
        }
    )


def test_the_surface_is_the_one_listed():
    changes = surface.changes(LIST, listing())
    assert not changes, f"{changes}\nIf this is meant, run bash scripts/write-surface.sh"


if __name__ == "__main__":
    LIST.write_text(listing())
