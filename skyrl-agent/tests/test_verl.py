"""In verl's own environment (integration.sh). Its worker, config and tensors are real; its GPU servers are not."""

from importlib.resources import files

import numpy as np
import pytest
import yaml
from scripted import Scripted, call, tokenizer

from skyrl_gym.rollout import SamplingParams

pytestmark = pytest.mark.integrations

ADD, RIGHT = call("bash", command="echo $((6 * 7))"), "<answer>42</answer>"
PROMPT_LENGTH, RESPONSE_LENGTH = 700, 300


class Servers:
    """Stands in for `LLMServerClient`, and answers as verl's vLLM server does."""

    def __init__(self, *replies):
        self.sampler, self.request_ids = Scripted(*replies), set()

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        from verl.workers.rollout.replica import TokenOutput

        self.request_ids.add(request_id)
        drawn = await self.sampler.sample(prompt_ids, SamplingParams(max_tokens=sampling_params["max_tokens"]))
        steps = {"global_steps": 3, "min_global_steps": 3, "max_global_steps": 3}
        return TokenOutput(token_ids=drawn.ids, log_probs=drawn.logprobs, stop_reason="completed", extra_fields=steps)


@pytest.fixture
def worker(tiny_model, tmp_path):
    from hydra import compose, initialize_config_dir
    from verl.experimental.agent_loop.agent_loop import AgentLoopWorker

    def made(servers, **task):
        (tmp_path / "task.yaml").write_text(yaml.safe_dump(task))
        loop = {"name": "skyrl", "_target_": "skyrl_agent.integrations.verl.AgentLoop", "task": f"{tmp_path}/task.yaml"}
        (tmp_path / "loops.yaml").write_text(yaml.safe_dump([loop]))
        rollout = {
            "name": "vllm",
            "prompt_length": PROMPT_LENGTH,
            "response_length": RESPONSE_LENGTH,
            "agent.agent_loop_config_path": tmp_path / "loops.yaml",
            "agent.default_agent_loop": "skyrl",
        }
        overrides = [f"actor_rollout_ref.rollout.{key}={value}" for key, value in rollout.items()]
        with initialize_config_dir(str(files("verl") / "trainer/config"), version_base=None):
            config = compose("ppo_trainer", [*overrides, f"actor_rollout_ref.model.path={tiny_model}"])
        return AgentLoopWorker(config, servers)

    return made


def batch(*questions, **columns):
    from verl.protocol import DataProto

    prompts = np.empty(len(questions), dtype=object)
    prompts[:] = [[{"role": "user", "content": question}] for question in questions]
    truths = np.array([{"style": "rule", "ground_truth": "42"}] * len(questions), dtype=object)
    return DataProto(non_tensor_batch={"raw_prompt": prompts, "reward_model": truths, **columns})


async def test_verls_worker_gets_the_exact_tokens_masks_and_reward(worker):
    servers = Servers(ADD, RIGHT)
    out = (await worker(servers, tools="bash").generate_sequences(batch("6 times 7?"))).batch
    last, sampled = tokenizer().encode(f"{RIGHT}<|im_end|>"), out["response_mask"][0].bool()
    assert out["input_ids"][0][out["attention_mask"][0].bool()].tolist() == servers.sampler.seen[1] + last
    assert tokenizer().decode(out["responses"][0][sampled]) == f"{ADD}<|im_end|>{RIGHT}<|im_end|>"
    assert out["rollout_log_probs"][0].tolist() == (-sampled.float()).tolist()
    assert out["rm_scores"].sum() == 1 and len(servers.request_ids) == 1


async def test_an_episode_that_is_cut_or_fails_fits_the_batch_and_is_masked(worker):
    def reply(text):
        return RIGHT if "right" in text else ADD if "endless" in text else 1 / 0

    out = await worker(Servers(reply), tools="bash").generate_sequences(batch("right", "endless", "broken"))
    assert out.batch["responses"].shape == (3, RESPONSE_LENGTH)
    assert out.batch["response_mask"].any(dim=1).tolist() == [True, False, False]
    assert [out.non_tensor_batch[name].tolist() for name in ("solved", "cut", "failed")] == np.eye(3).tolist()


async def test_each_context_of_memagent_is_a_sequence_for_the_v1_trainer(worker):
    async def keep(output, validate, **columns):
        return output

    servers = Servers("42")
    made = worker(servers, task="memagent", agent={"chunk_tokens": 100}, generator={"max_generate_length": 20})
    made._agent_loop_postprocess = keep  # the v1 worker's own puts each sequence in a queue that needs a cluster
    columns = {key: values[0] for key, values in batch("?").non_tensor_batch.items()}
    where = {"step": 0, "sample_index": 0, "rollout_n": 0, "validate": False}
    outputs = await made._run_agent_loop({"temperature": 1.0}, where, agent_name="skyrl", document="x" * 250, **columns)
    tensors = [output.as_dict() for output in outputs]
    assert [each["prompts"].tolist() for each in tensors] == servers.sampler.seen and len(tensors) == 4
    assert all(each["response_mask"].all() and each["rm_scores"][-1] == 1 for each in tensors)
