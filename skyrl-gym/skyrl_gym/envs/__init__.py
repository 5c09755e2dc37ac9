"""Exports the registry's functions, and registers the built-in environments.

Each environment is imported when it is first made.
"""

from skyrl_gym.envs.loading import load_module, loaded_files
from skyrl_gym.envs.registration import EnvSpec, deregister, register, resolve
from skyrl_gym.envs.reward_function import reward_env

__all__ = ["EnvSpec", "deregister", "load_module", "loaded_files", "register", "resolve", "reward_env"]

_BUILT_IN = {
    "aime": "aime:AIMEEnv",
    "alphabet_sort": "alphabet_sort:AlphabetSortEnv",
    "gsm8k": "gsm8k:GSM8kEnv",
    "gsm8k_multi_turn": "gsm8k:GSM8kMultiTurnEnv",
    "humaneval": "humaneval:HumanEvalEnv",
    "lcb": "lcb:LCBEnv",
    "reverse_text": "reverse_text:ReverseTextEnv",
    "search": "search:SearchEnv",
    "searchcode": "searchcode:SearchCodeEnv",
    "smallest_number": "smallest_number:SmallestNumberEnv",
    "text2sql": "text2sql:Text2SQLEnv",
    "wiki_search": "wiki_search:WikiSearchEnv",
    "wordle": "wordle:WordleEnv",
}
for _id, _place in _BUILT_IN.items():
    register(_id, f"{__name__}.{_place}")
register("gymnasium", "skyrl_gym.adapters.gymnasium_in:GymnasiumEnv")
register("openenv", "skyrl_gym.adapters.openenv:OpenEnv")
