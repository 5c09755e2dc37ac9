"""The public surface is the one in surface.txt, so that a break shows as a diff."""

from pathlib import Path

import surface
from scripted import Scripted, tokenizer

from skyrl_agent.agents import AGENTS
from skyrl_agent.auto import token_policy
from skyrl_agent.cli import app
from skyrl_agent.config.schema import GeneratorConfig, TaskFile
from skyrl_agent.dispatcher import DISPATCHERS
from skyrl_agent.integrations import BACKENDS
from skyrl_agent.proxy.standalone import Episodes
from skyrl_agent.tasks import TASKS
from skyrl_agent.tools.choosing import TOOLS, _settings_of
from skyrl_gym.envs import resolve

PACKAGE = Path(__file__).parents[1]
SOURCE, LIST = PACKAGE / "skyrl_agent", PACKAGE / "tests" / "surface.txt"


def parts():
    kinds = {"agent": AGENTS, "task": TASKS, "tools": TOOLS, "dispatcher": DISPATCHERS, "backend": BACKENDS}
    for kind, built_in in kinds.items():
        for name, place in built_in.items():  # in their order, since the first is the usual one
            part = resolve(place).load()
            yield f"{kind}[{name}]"
            yield from surface.keys(_settings_of(part) if kind == "tools" else part, f"{kind}[{name}].")


def routes():
    episodes = Episodes(token_policy(Scripted(), tokenizer(), False), GeneratorConfig(), "model", Path())
    return sorted(f"{method} {route.path}" for route in episodes.routes(None) for method in route.methods)


def listing():
    return surface.render(
        {
            "Names": surface.names(SOURCE),
            "Commands": surface.commands(app, "skyrl-agent"),
            "Keys of a task file": surface.keys(TaskFile),
            "Parts and their keys": parts(),
            "Routes of proxy": routes(),
            "Environment variables": surface.variables(SOURCE),
            "Extras": surface.extras(PACKAGE),
        }
    )


def test_the_surface_is_the_one_listed():
    changes = surface.changes(LIST, listing())
    assert not changes, f"{changes}\nIf this is meant, run bash scripts/write-surface.sh"


if __name__ == "__main__":
    LIST.write_text(listing())
