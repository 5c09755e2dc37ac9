"""Agents: the loops that lead a model through a task."""

AGENTS = {
    "react": "skyrl_agent.agents.react:ReAct",
    "coding": "skyrl_agent.agents.coding:Coding",
    "memagent": "skyrl_agent.agents.memagent:MemAgent",
    "program": "skyrl_agent.agents.program:Program",
}
