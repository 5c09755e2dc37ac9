"""vLLM's real server, from its command line to its routes and replies, in front of a stand-in for its GPU workers.

It runs in vLLM's environment, with the words that `vllm serve` would get. The stand-in gives what it is sent to
vLLM's own request models and signatures, and `/calls` lists what it was asked. Token `i` of a reply is `10 + i`.
"""

import asyncio
import inspect
import os
import re
import sys
from types import SimpleNamespace
from unittest.mock import create_autospec

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

import numpy as np
import uvicorn
from safetensors.torch import load_file
from torch.multiprocessing.reductions import rebuild_cuda_tensor
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.logprobs import FlatLogprobs, Logprob
from vllm.outputs import CompletionOutput, RequestOutput, SamplingMask, WeightVersionSpan
from vllm.renderers import renderer_from_config
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.worker.gpu_worker import Worker, compute_tensor_digests

calls, held = [], {}


def parse(words):
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(words)
    validate_parsed_serve_args(args)
    args.model = args.model_tag
    return args


def stand_in(config):
    engine, label = create_autospec(AsyncLLM, instance=True), ["default"]
    engine.vllm_config, engine.model_config, engine.errored = config, config.model_config, False
    engine.renderer, engine.input_processor = renderer_from_config(config), None
    engine.get_weight_version.side_effect = lambda: label[-1]
    engine.is_tracing_enabled.return_value = False

    async def generate(prompt, params, request_id, lora_request=None, **unused):
        settings = {name: getattr(params, name) for name in ("temperature", "top_k", "top_p", "seed", "stop")}
        calls.append(["generate", settings, lora_request and lora_request.lora_path])
        if "mm_placeholders" in prompt:
            calls.append(["pictures", prompt["prompt_token_ids"], prompt["mm_hashes"]["image"]])
        drawn = range(10, 10 + params.max_tokens)
        end = next((at + 1 for at, token in enumerate(drawn) if token in params.stop_token_ids), None)
        ids, logprobs = list(drawn[:end]), FlatLogprobs()
        for token in ids:
            logprobs.append_fast([token], [-token / 100], iter([1]), [None])
        spans = [WeightVersionSpan(label[-1], 0, len(ids))]
        if params.seed == 99:  # as if it had been in flight during the last sync
            spans = [WeightVersionSpan(label[-2], 0, 1), WeightVersionSpan(label[-1], 1, len(ids))]
        reply = CompletionOutput(
            0, "", ids, 0.0, logprobs, finish_reason="stop" if end else "length", weight_versions=spans
        )
        seen, scores = prompt["prompt_token_ids"], None
        if params.seed == 98:  # as if it had been started for replay
            reply.sampling_mask = SamplingMask([[token, 0] for token in ids])
            reply.routed_experts = np.array([*seen, *ids[:-1]], np.uint8).reshape(-1, 1, 1)
        if params.prompt_logprobs is not None:
            scores = [None, *({token: Logprob(-token / 100, 1)} for token in seen[1:])]
        yield RequestOutput(request_id, None, seen, scores, [reply], True, num_cached_tokens=2)

    def collective_rpc(method, timeout=None, args=(), kwargs=None):
        inspect.signature(getattr(Worker, method)).bind(None, *args, **kwargs)
        files = sorted(os.scandir(kwargs["weights_path"]), key=lambda entry: entry.name)
        weights = {name: tensor for file in files for name, tensor in load_file(file.path).items()}
        calls.append([method, [*weights]])
        # The projections that vLLM fuses are left out: only its real model could say how.
        held.update({name: weights[name] for name in weights if not re.search(r"\.([qkv]|gate|up)_proj", name)})

    def checksums():
        digests = compute_tensor_digests(SimpleNamespace(named_parameters=held.items))
        return [{f"dp0:pp0:pcp0:tp0:{name}": digest for name, digest in digests.items()}]

    def init_transfer(request):
        kind = NCCLWeightTransferEngine if request.init_info else IPCWeightTransferEngine
        calls.append(["init_transfer", type(kind.init_info_cls(**request.init_info)).__name__])

    def update_weights(request):
        by_ipc = "ipc_handles_pickled" in request.update_info
        info = (IPCWeightTransferEngine if by_ipc else NCCLWeightTransferEngine).update_info_cls(**request.update_info)
        bound = [
            inspect.signature(rebuild_cuda_tensor).bind(*arguments).arguments
            for by_gpu in (info.ipc_handles if by_ipc else ())
            for arguments in by_gpu.values()
        ]
        calls.append(
            ["update_weights", info.names, [[one["storage_handle"].hex(), one["tensor_size"]] for one in bound]]
        )

    def noting(name, result=None):
        return lambda *args, **kwargs: calls.append([name, *map(str, (*args, *kwargs.values()))]) or result

    for name in ("pause_generation", "resume_generation", "sleep", "wake_up", "start_weight_update"):
        getattr(engine, name).side_effect = noting(name, True)
    for name in ("finish_weight_update", "shutdown_weight_transfer_engine", "reset_prefix_cache"):
        getattr(engine, name).side_effect = noting(name, True)
    engine.add_lora.side_effect = lambda lora: calls.append(["add_lora", lora.load_inplace]) or True
    engine.update_weight_version.side_effect = lambda version: label.append(version) or calls.append(
        ["version", version]
    )
    engine.generate, engine.collective_rpc.side_effect = generate, collective_rpc
    engine.init_weight_transfer_engine.side_effect, engine.update_weights.side_effect = init_transfer, update_weights
    engine.compute_weight_checksums.side_effect = checksums
    return engine


async def main():
    args = parse(sys.argv[sys.argv.index("serve") + 1 :])
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
    app = build_app(args, ("generate",), config.model_config)
    await init_app_state(stand_in(config), app.state, args, ("generate",))

    @app.get("/calls")
    def take_calls():
        taken, calls[:] = calls[:], []
        return taken

    @app.post("/quantization")
    def read_quantization(words: list[str]):
        from vllm.config.quantization import _ONLINE_SHORTHANDS

        online = _ONLINE_SHORTHANDS[AsyncEngineArgs.from_cli_args(parse(words)).quantization]
        return [str(online.linear.weight.dtype), str(online.moe.weight.dtype)]

    @app.post("/parse")
    def parse_other(words: list[str]):
        given = AsyncEngineArgs.from_cli_args(parse(words))
        transfer = given.weight_transfer_config and given.weight_transfer_config.backend
        assert transfer is None or transfer in WeightTransferEngineFactory._registry
        return [transfer, given.logprobs_mode, given.enable_sleep_mode, given.enable_prefix_caching]

    await uvicorn.Server(uvicorn.Config(app, args.host, args.port, lifespan="off")).serve()


if __name__ == "__main__":
    asyncio.run(main())
