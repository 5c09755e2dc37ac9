"""Puts the compiled CPU kernels into the wheel, or beside the sources for an editable install."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if libraries := runpy.run_path(f"{self.root}/skyrl_train/kernels/build.py")["build"]():
            build_data["artifacts"] += [str(Path(path).relative_to(self.root)) for path in libraries]
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
