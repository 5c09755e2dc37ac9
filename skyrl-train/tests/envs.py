"""Environments for the tiny models."""

import random
import threading
import time

from skyrl_gym.envs.base_text_env import BaseTextEnv


class Letter(BaseTextEnv):
    """The reward is the share of the reply that is the letter a."""

    def __init__(self, env_config, extras):
        super().__init__()
        self.env_config, self.extras = env_config, extras

    def step(self, action):
        reward = action.count("a") / max(len(action), 4)
        return {"observations": [], "reward": reward, "done": True, "metadata": {"success": reward == 1}}

    def get_metrics(self):
        return {"row": self.extras["row"]}


class Variety(Letter):
    """Hardly any two replies earn the same, so even a small group has advantages."""

    def step(self, action):
        return {**super().step(action), "reward": sum(map(ord, action)) % 97 / 97}


class Chatty(Letter):
    """Three turns, each of which takes its own time."""

    def step(self, action):
        self.turns += 1
        time.sleep(random.random() * 0.003)
        observation = {"role": "user", "content": f"turn {self.turns}"}
        return {**super().step(action), "observations": [observation], "done": self.turns == 3}


class Twice(Variety):
    """Two turns."""

    def step(self, action):
        self.turns += 1
        observation = {"role": "user", "content": "once more"}
        return {**super().step(action), "observations": [observation], "done": self.turns == 2}


class Noting(Letter):
    """Writes down which rows were played."""

    def step(self, action):
        with open(self.env_config.notes, "a") as notes:
            print(self.extras["row"], file=notes)
        return super().step(action)


class Faulty(Letter):
    """Does what the row's `fault` says."""

    def step(self, action):
        if self.extras.get("fault") == "hang":
            threading.Event().wait()
        if self.extras.get("fault") == "raise":
            raise KeyError("the answer")
        return super().step(action)


class Brief(Letter):
    """For algorithms that punish a reply that is cut off: the reward is 1 for an a at its start."""

    def step(self, action):
        return {"observations": [], "reward": float(action.startswith("a")), "done": True, "metadata": {}}


class Constant(Letter):
    """Even rows always earn the same."""

    def step(self, action):
        return {**super().step(action), "reward": len(set(action)) + action.count("a") if self.extras["row"] % 2 else 1}


class Hostile(Letter):
    def step(self, action):
        observation = {"role": "<b>tool", "content": HOSTILE}
        return {**super().step(action), "observations": [observation]}

    def get_metrics(self):
        return {"<img src=x onerror=alert(1)>": 1}


HOSTILE = "</pre><script>document.title='ran'</script>\x1b[2J\x1b]0;title\x07\x9b1m[bold red]x[/nothing]"


class Graded(Twice):
    """Two turns, with an observation that names the row. A row with a `fault` fails."""

    def step(self, action):
        if self.extras.get("fault"):
            raise KeyError("the answer")
        output = super().step(action)
        observations = [{"role": "user", "content": f"once more, row {self.extras['row']}"}]
        return {**output, "observations": observations}


class Equipped(Letter):
    def init(self, prompt):
        return prompt, {"tools": [{"type": "function", "function": {"name": "peek"}}]}


class Slides(Variety):
    """Two turns. The observation is a picture that depends on the reply, in a file that the next episode overwrites."""

    def step(self, action):
        from PIL import Image

        self.turns += 1
        path = f"{self.env_config.folder}/slide-{threading.get_ident()}.png"
        Image.new("RGB", (16, 24), (sum(map(ord, action)) % 256, 90, 200)).save(path)
        observation = {"role": "user", "content": [{"type": "image", "path": path}, {"type": "text", "text": "more"}]}
        return {**super().step(action), "observations": [observation], "done": self.turns == 2}
