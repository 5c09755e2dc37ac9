"""The base class of agents."""

from abc import abstractmethod
from typing import ClassVar

from skyrl_agent.config.section import Section
from skyrl_agent.episode.episode import Episode
from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.base import Assignment


class Agent(Section):
    """Leads a model through one episode of a task; subclass it to write your own agent.

    Its fields are its keys in the task file. One instance serves all episodes, so it must keep no state of any of them.
    """

    usual_max_turns: ClassVar[int | None] = 20
    usual_tools: ClassVar[tuple[str, ...]] = ()  # beside the task file's, which may set their keys
    takes_tools: ClassVar[bool] = True
    needs_workspace: ClassVar[bool] = False  # if so, it is opened during set-up

    @abstractmethod
    async def run(self, episode: Episode, assignment: Assignment, runtime: Runtime) -> str:
        """Runs the episode to its end, and returns the reply that holds the answer."""
