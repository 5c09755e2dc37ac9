"""Writing an evaluation's episodes for people and scripts to read."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from skyrl_gym.rollout import ChatFormat, Trajectory
from skyrl_train import storage
from skyrl_train.controller.groups import Group, first_reply
from skyrl_train.evaluation.scores import source_of

AGGREGATED = "aggregated_results"


def write_dumps(folder: Path, groups: Sequence[Group], metrics: Mapping[str, float], chat: ChatFormat) -> None:
    files: dict[str, list[Mapping[str, Any]]] = {AGGREGATED: [metrics]}
    for group in groups:
        name = re.sub(r"[^\w.-]|^\.", "_", source_of(group))[:60]
        records = [_record(group, trajectory, chat) for trajectory in group.trajectories]
        files.setdefault(f"{name}_" if name == AGGREGATED else name, []).extend(records)
    with storage.write_folder(folder) as partial:
        for name, lines in files.items():
            (partial / f"{name}.jsonl").write_text("".join(json.dumps(line, default=str) + "\n" for line in lines))


def _record(group: Group, trajectory: Trajectory, chat: ChatFormat) -> dict[str, Any]:
    """`output_response` is all that followed the prompt: replies, and the observations between them."""
    turns = trajectory.turns
    prompt = trajectory.context_ids(0) if turns else []
    if chat.retokenize_chat_history:  # its contexts repeat what the template rewrote
        response = "\n".join(str(each.get("content")) for each in trajectory.messages[first_reply(trajectory) :])
    else:
        pieces = [piece for turn in turns for piece in (turn.context.new_ids, turn.reply.ids)][1:]
        response = chat.decode([token for piece in pieces for token in piece])
    return {
        "input_prompt": chat.decode(prompt),
        "output_response": response,
        "score": trajectory.reward,
        "stop_reason": turns[-1].reply.stop_reason if turns and not trajectory.failure else "failure",
        "env_class": group.env_class,
        "env_extras": group.row.extras,
        "data_source": group.row.extras.get("data_source") or source_of(group),
        "success": trajectory.success,
        "failure": trajectory.failure and trajectory.failure.message,
        "messages": trajectory.messages,
    }
