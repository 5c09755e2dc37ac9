"""`view`: serving run folders to a browser."""

from collections.abc import Sequence
from pathlib import Path

import uvicorn

from skyrl_train.checkpoints.folders import is_running
from skyrl_train.entrypoints.monitor import check_run_folder
from skyrl_train.error import ConfigError
from skyrl_train.serving import listen
from skyrl_train.tracking.record import Record
from skyrl_train.tracking.runs import AgentRun, Run
from skyrl_train.tracking.server import make_app
from skyrl_train.tracking.store import episode_files, open_episodes

MAX_RUNS = 32


def view(folders: Sequence[Path], port: int) -> None:
    """Serves the runs' page until it is interrupted."""
    if len(folders) > MAX_RUNS:
        raise ConfigError(f"{len(folders)} runs are too many for one page; give at most {MAX_RUNS}")
    app = make_app([*map(open_run, folders)], is_running)
    try:
        listener = listen("127.0.0.1", port, None)
    except ConfigError as error:
        raise ConfigError(f"{error}; give another --port, or 0 for any free one") from error
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
    options = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=1)
    uvicorn.Server(options).run([listener])


def open_run(folder: Path) -> Run:
    if AgentRun.is_in(folder):
        run: Run = AgentRun(folder)
    else:
        check_run_folder(folder)
        for path in [*episode_files(folder).values()][-1:]:
            open_episodes(path)  # refuses a later format
        run = Run(Record(folder))
    run.refresh()
    return run
