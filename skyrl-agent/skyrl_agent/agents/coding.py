"""The coding agent: ReAct in a workspace, with a persistent shell, a file editor and code search."""

from typing import ClassVar

from skyrl_agent.agents.react import ReAct


class Coding(ReAct):
    usual_max_turns: ClassVar[int | None] = 100
    usual_tools: ClassVar[tuple[str, ...]] = ("bash", "editor", "code_search")
    needs_workspace: ClassVar[bool] = True

    system_prompt: str = (
        "You are a software engineer at work in a folder. Find the code that matters, read it, make the smallest "
        "change that is right, and run it to check. When you have finished, say so without calling a tool."
    )
