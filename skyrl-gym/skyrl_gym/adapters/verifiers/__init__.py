"""Adapts an installed environment of the `verifiers` library, named by its hub id, to our interface."""

import importlib
import importlib.metadata
import re

from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.error import RegistrationError


def from_verifiers(hub_id: str) -> type[BaseTextEnv]:
    """Returns an environment class for the installed verifiers environment with this hub id.

    An id may come from a data file, so only a package that depends on verifiers is imported.
    """
    name, _, version = hub_id.partition("/")[2].partition("@")
    try:
        package = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        raise RegistrationError(
            f"unknown environment '{hub_id}'. If it is a verifiers environment, install its package '{name}' first"
        ) from None
    if not any(re.match(r"verifiers(?![\w.-])", requirement) for requirement in package.requires or ()):
        raise RegistrationError(f"the package '{name}' does not depend on verifiers, so it is no verifiers environment")
    if version not in ("", "latest", package.version):
        raise RegistrationError(f"'{hub_id}' asks for version {version}, and {package.version} is installed")
    try:
        module = importlib.import_module(name.replace("-", "_").lower())
    except Exception as error:
        raise RegistrationError(
            f"cannot import the verifiers environment '{hub_id}': {type(error).__name__}: {error}. "
            "One that defines load_environment needs verifiers 0.3.1; a taskset needs 0.4"
        ) from error
    base: type[BaseTextEnv]
    if hasattr(module, "load_environment"):
        from skyrl_gym.adapters.verifiers.classic import ClassicEnv as base
    else:
        from skyrl_gym.adapters.verifiers.taskset import TasksetEnv as base
    return type(module.__name__, (base,), {"module": module, "__doc__": f"The verifiers environment {hub_id}."})
