"""Dispatchers decide when each episode is set up, run and graded, and on which runtime."""

DISPATCHERS = {
    "pipeline": "skyrl_agent.dispatcher.pipeline:Pipeline",
    "batch": "skyrl_agent.dispatcher.batch:Batch",
    "pool": "skyrl_agent.dispatcher.pool:Pool",
}
