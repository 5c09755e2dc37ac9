"""The engine's entry point. The API process starts it, and sends the settings on standard input."""

import logging
import sys

import filelock

from tx.error import TxError
from tx.tinker.engine.link import Link


def main() -> None:
    link = Link()  # first, so that the process ends with the API's even while it loads
    logging.basicConfig(format="engine: %(message)s")

    from tx.checkpoints.storage import Storage
    from tx.models.architecture import Architecture
    from tx.models.devices import configure_jax
    from tx.models.loading import load_model
    from tx.settings import Settings
    from tx.tinker.engine.context import EngineContext
    from tx.tinker.engine.loop import Engine
    from tx.tinker.store.database import Database

    settings = Settings(**link.orders["settings"])
    home = settings.state_dir
    try:
        with filelock.FileLock(home / "engine.lock", timeout=60):  # the last server's engine may still be exiting
            configure_jax(home / "compiled")
            models = {name: load_model(Architecture(**each), settings) for name, each in link.orders["models"].items()}
            engine = Engine(EngineContext(settings, Database(home), Storage(home), link), models)
            link.send(ready=True)
            engine.run()
    except (TxError, filelock.Timeout) as error:
        link.send(failed=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
