"""The base class of tasks."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from skyrl_agent.config.section import Section
from skyrl_agent.runtime import Runtime
from skyrl_gym.data import Row
from skyrl_gym.envs.base_text_env import ConversationType, ground_truth
from skyrl_gym.sandbox import SessionSettings
from skyrl_gym.tools.core import ToolGroup


@dataclass(frozen=True)
class Assignment:
    """What a task gives the agent for one episode. The agent sees nothing else of the row."""

    messages: ConversationType
    tools: Sequence[ToolGroup] = ()
    instruction: str = ""  # how to answer
    document: str | None = None  # too long for a prompt
    max_seconds: float | None = None  # the task's own limit on the agent, if that is below `generator.max_seconds`

    @property
    def question(self) -> str:
        """The text of the last message."""
        content = self.messages[-1].get("content") or ""
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


@dataclass(frozen=True)
class Grade:
    reward: float
    success: bool
    metrics: Mapping[str, Any] = field(default_factory=dict)
    log: str = ""  # of the grader. It is saved with an episode that did not succeed
    fault: str | None = None  # why the reward means nothing. The episode has then failed


class Task(Section):
    """Defines what the agent is asked to do and how it is graded; subclass it to write your own task.

    Its fields are its keys in the task file. One instance serves all episodes, so it must keep no state of any of them.

    `open`, `set_up`, `collect` and `grade` may block or be async. What they raise makes the episode a failure.
    """

    usual_agent: ClassVar[str] = "react"
    usual_columns: ClassVar[Mapping[str, str]] = {}
    grades_on_same_runtime: ClassVar[bool] = False  # for work that cannot be carried over, such as a running server

    @property
    def reads_workspace(self) -> bool:
        """Whether the submission that is graded comes from the workspace."""
        return False

    def require(self, sandbox: SessionSettings) -> None:
        """Checks that what every episode needs is there, and raises `skyrl_gym.error.Error` if it is not."""

    def read_source(self, source: str) -> Iterable[tuple[str, dict[str, Any]]] | None:
        """Reads a source of data in the task's own way, as each row's origin and columns. None: in the usual way."""
        return None

    def check(self, row: Row) -> None:
        """Validates a row, and raises `skyrl_gym.error.Error` if it cannot be run.

        It sees every row before the model is loaded.
        """

    def runtime_key(self, row: Row) -> Hashable:
        """Says which rows may share a runtime: those with equal keys can use what `open` made for any of them."""
        return None

    def open(self, runtime: Runtime, row: Row) -> Any:
        """Creates the resources that several episodes may reuse."""

    def set_up(self, runtime: Runtime, row: Row) -> Any:
        """Creates the resources of this episode alone, and returns its `Assignment`."""
        return Assignment(row.prompt)

    def collect(self, runtime: Runtime, row: Row, reply: str) -> Any:
        """Returns the text to grade, from the agent's last reply or from what it did to the runtime."""
        return reply

    @abstractmethod
    def grade(self, runtime: Runtime, row: Row, submission: str) -> Any:
        """Scores a submission, on a new runtime. Returns a `Grade`, or a reward, which is a success if above zero."""

    def try_out(self, runtime: Runtime, row: Row, solved: bool) -> Any:
        """For `skyrl-agent check`: grades the row's own solution, or if not `solved`, no work at all."""
        return self.grade(runtime, row, str(ground_truth(row.extras)) if solved else "")

    def reports(self, model: str, episodes: Sequence[tuple[Row, int, str | None]]) -> Mapping[str, str]:
        """Returns extra files for `skyrl-agent run` to write, as their text by name.

        `episodes` holds each episode's row, sample number and submission.
        """
        return {}
