"""Tasks: what an agent is asked to do, and how it is graded."""

TASKS = {
    "general": "skyrl_agent.tasks.general:General",
    "swe_bench": "skyrl_agent.tasks.swe_bench.task:SweBench",
    "harbor": "skyrl_agent.tasks.harbor.task:Harbor",
    "memagent": "skyrl_agent.tasks.long_document:LongDocument",
    "web_research": "skyrl_agent.tasks.web_research:WebResearch",
}
