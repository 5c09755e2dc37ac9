"""`eval` and `synthesize`: episodes without training, on a local model or an endpoint."""

import contextlib
import datetime
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skyrl_gym.rollout import ChatFormat
from skyrl_train.cancellation import run_blocking
from skyrl_train.checkpoints.code_digests import changed_files
from skyrl_train.checkpoints.folders import ELSEWHERE, START_ANEW, claim, folder_of, holds_another, write_config
from skyrl_train.checkpoints.store import find_checkpoints, read_state, with_model_of
from skyrl_train.compute import compute
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.placement import PlacementConfig
from skyrl_train.config.schema import in_process
from skyrl_train.dataset.prompts import Prompts
from skyrl_train.entrypoints.result import RunResult
from skyrl_train.error import CheckpointError, Error
from skyrl_train.evaluation.evaluator import Evaluator
from skyrl_train.evaluation.synthesis import Progress, Synthesizer
from skyrl_train.generators.base import GeneratorInterface
from skyrl_train.inference_engines.base import InferenceEngine
from skyrl_train.inference_engines.endpoint import Endpoint, MessageCodec
from skyrl_train.rollout.groups import GroupSource
from skyrl_train.setup.plan import Plan, hosting_environments
from skyrl_train.tracking.callbacks import run_callbacks
from skyrl_train.tracking.notices import CODE_CHANGED
from skyrl_train.tracking.tracker import Tracker, track

if TYPE_CHECKING:
    from skyrl_train.weight_sync.base import WeightSync

logger = logging.getLogger(__name__)


class _LocalModel:
    """A model to sample from without training.

    Making it checks all that it can. `start` builds or launches the engines.
    """

    def __init__(self, plan: Plan[Prompts], config: SkyRLConfig, prompts: Prompts) -> None:
        from skyrl_train.setup.context import open_context  # an endpoint needs no torch
        from skyrl_train.setup.engines import check_engines, check_launch

        self._plan, self._context = plan, open_context(_unplaced(config))
        check_engines(self._context, trains=False)
        check_launch(self._context.config)
        prompts.fit(self._context.chat, config.trainer.max_prompt_length, self._context.prompt_room)
        self.chat = self._context.chat
        self._learner: Any = None
        self._working_folder = Path.cwd()

    def start(self, folder: Path, held: contextlib.ExitStack, date: datetime.date) -> GeneratorInterface:
        from skyrl_train.placement.launcher import LocalLauncher
        from skyrl_train.setup.engines import Engines, build_memory_sync, build_native_engine
        from skyrl_train.weight_sync.sender import Sender

        context, config = self._context.on_date(date), self._context.config
        self._engine: InferenceEngine
        self._sync: WeightSync
        if in_process(config):
            self._engine, self._has_model = build_native_engine(context), False
            self._sync = build_memory_sync(context, self, self._engine)
        else:
            launcher = held.enter_context(LocalLauncher(config, folder / "logs"))
            engines = held.enter_context(contextlib.closing(Engines(context, launcher)))
            self._engine, self._sync = engines.engine(), engines.weight_sync(Sender(self, True), folder / ".weights")
            context = replace(context, engine_limit=engines.limit)
            # A server that ran before us may hold any weights.
            self._has_model = engines.method != "adapter" and not config.generator.remote_inference_engine_urls
        return self._plan.make_generator(context.rollout_config, context.chat.tokenizer, self._engine)

    async def load(self, checkpoint: Path | None, version: int) -> None:
        from skyrl_train.setup.learners import build_plain

        if checkpoint is None and self._has_model:
            return
        await self._engine.sleep()
        with contextlib.chdir(self._working_folder):  # an environment may have changed it
            self._learner = await compute(build_plain, self._context, "policy", trains=False)
        if checkpoint is not None:
            await compute(self._learner.load, checkpoint / "policy")
        await self._sync.publish(version)
        self._learner = None

    def weights(self) -> Any:
        return self._learner.weights()

    def export_adapter(self, folder: Path) -> None:
        self._learner.export_adapter(folder)

    async def close(self) -> None:
        with contextlib.suppress(Error):  # an engine that is lost holds no memory
            await self._engine.sleep()


class _EndpointModel:
    def __init__(self, plan: Plan[Prompts], config: SkyRLConfig, prompts: Prompts) -> None:
        generator = config.generator.model_copy(update={"retokenize_chat_history": True})
        self._endpoint = Endpoint(
            generator.endpoint, str(config.trainer.policy.model.path), generator.chat_template_kwargs
        )
        prompts.warn_of_unseen_pictures('an endpoint gets one only where the prompt has a part {"type": "image"}')
        self.chat = ChatFormat(MessageCodec(), retokenize_chat_history=True)
        self._generator = plan.make_generator(
            config.model_copy(update={"generator": generator}), MessageCodec(), self._endpoint
        )

    def start(self, folder: Path, held: contextlib.ExitStack, date: datetime.date) -> GeneratorInterface:
        return self._generator

    async def load(self, checkpoint: Path | None, version: int) -> None:
        """Does nothing, since the endpoint has its model."""

    async def close(self) -> None:
        """Does nothing, since it holds nothing."""


def _unplaced(config: SkyRLConfig) -> SkyRLConfig:
    """The config without its placement and its staleness.

    A file that also serves `rl` may place learners and let engines run ahead of them, and here there are none.
    """
    placement = PlacementConfig(start_timeout=config.trainer.placement.start_timeout)
    trainer = config.trainer.model_copy(update={"placement": placement, "max_staleness": 0})
    return config.model_copy(update={"trainer": trainer})


def _open_model(plan: Plan[Prompts], config: SkyRLConfig, prompts: Prompts) -> _LocalModel | _EndpointModel:
    return (_EndpointModel if config.generator.backend == "openai" else _LocalModel)(plan, config, prompts)


def run_eval(plan: Plan[Prompts]) -> RunResult:
    config = plan.config
    checkpoints: dict[int, Path | None] = {0: None}
    if config.trainer.eval_checkpoints is not None:
        found = find_checkpoints(Path(config.trainer.eval_checkpoints).expanduser().absolute())
        checkpoints, config = {read_state(path).step: path for path in found}, with_model_of(found[-1], config)
    trainer, generator, model = config.trainer, config.generator, _open_model(plan, config, plan.validation)
    named = folder_of(config, "eval")
    folder = named.absolute()  # an environment may change the working folder

    async def evaluate_each(evaluator: Evaluator, tracker: Tracker) -> None:
        try:
            for step, checkpoint in checkpoints.items():
                tracker.doing("evaluating")
                await model.load(checkpoint, step)
                tracker.log(step, max(checkpoints), await evaluator(step))
                if await run_callbacks(plan.given.callbacks, tracker.record.last):
                    break
        finally:
            await model.close()

    with claim(folder, "eval"), hosting_environments(plan), contextlib.ExitStack() as held:
        source = GroupSource(
            model.start(folder, held, generator.chat_template_date or datetime.date.today()),
            model.chat,
            plan.validation,
            generator.eval_sampling_params,
            generator.eval_n_samples_per_prompt,
            generator.batch_timeout,
            rewards=plan.rewards(plan.validation),
        )
        evaluator = Evaluator(source, trainer.eval_batch_size, trainer.seed, folder, alone=True)
        write_config(config, "eval", folder)
        with track(config, folder, None, outside=False) as tracker:
            run_blocking(evaluate_each(evaluator, tracker), takes_calls=plan.takes_calls)
    return RunResult(named, tracker.record.read_metrics())


def run_synthesis(plan: Plan[Prompts]) -> RunResult:
    config, generator = plan.config, plan.config.generator
    model, named = _open_model(plan, config, plan.training), folder_of(config, "synthesize")
    folder = named.absolute()  # an environment may change the working folder

    async def synthesize(source: GroupSource, progress: Progress, tracker: Tracker) -> None:
        try:
            await model.load(None, 0)
            await Synthesizer(config, source, folder).run(progress, tracker)
        finally:
            await model.close()

    with claim(folder, "synthesize"), hosting_environments(plan), contextlib.ExitStack() as held:
        progress = Progress.read(folder, plan.training.fingerprint)
        if progress.rows and holds_another(folder, config, "synthesize"):
            raise CheckpointError(f"the data in {folder} was made with other settings; {ELSEWHERE}")
        code = plan.code_digests()
        if changed := changed_files(progress.code, code) if progress.rows else "":
            logger.warning(
                "the code in %s has changed, and the data of the first %d rows stays as the old code scored it. %s",
                *(changed, progress.rows, START_ANEW),
            )
        if progress.rows < len(plan.training):  # a finished run keeps the digests of the code that made it
            progress.code = code
        progress.date = generator.chat_template_date or progress.date or datetime.date.today()
        source = GroupSource(
            model.start(folder, held, progress.date),
            model.chat,
            plan.training,
            generator.sampling_params,
            generator.n_samples_per_prompt,
            generator.batch_timeout,
            rewards=plan.rewards(plan.training),
        )
        write_config(config, "synthesize", folder)
        logger.info("run folder: %s", folder)
        with track(config, folder, progress.step, outside=False) as tracker:
            tracker.mark(progress.step + 1, [CODE_CHANGED] if changed else [])
            run_blocking(synthesize(source, progress, tracker), takes_calls=plan.takes_calls)
    return RunResult(named, tracker.record.read_metrics())
