"""A training run. Each round generates as many samples as the disk may hold, and trains on them."""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from random import Random

import torch
from msgspec.structs import replace

from surefoot.backends import uses_gpu
from surefoot.backends.cpu.threads import default_threads
from surefoot.checkpoints import Checkpoint, open_target
from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError
from surefoot.frontend.text.model_text import ModelTexts, load_texts
from surefoot.system.prompt_files import Prompt
from surefoot.training.clock import Clock
from surefoot.training.data.generation import SampleGenerator, encode
from surefoot.training.data.samples import Sample
from surefoot.training.eagle3.export import export_head
from surefoot.training.eagle3.trainer import Trainer
from surefoot.training.progress import Progress
from surefoot.training.run_folder import Evaluation, RunFolder, RunRecord
from surefoot.training.target import Target, choose_taps, read_target

logger = logging.getLogger(__name__)

GENERATING_SHARE = 0.5  # The share of the run's time that goes to generating samples.
_TEMPERATURE = 0.5  # Greedy answers repeat themselves, and so teach less.
_HELD_OUT = 32
_MEASUREMENTS = 8
_SECONDS_PER_RECORD = 10.0
SECONDS_PER_CHECKPOINT = 120.0


def train_draft(
    config: EngineConfig, prompts: list[Prompt], out: Path, seconds: float, disk: int
) -> RunRecord:
    """Train a head into `out`, or go on with the run that is there.

    Without prompts, the target writes its own. `seconds` covers all starts of the run, and `disk`
    bounds the bytes of stored states.
    """
    if config.load_format == "dummy":
        raise ConfigError("A head learns from the model's real weights. Drop --load-format dummy.")
    if config.speculative_model:
        logger.warning("--speculative-model has no effect: a full batch has no rows for drafts.")
    config, prompts = replace(config, speculation=False), _distinct(prompts)
    with closing(Clock()) as clock:
        checkpoint = open_target(config)
        texts = load_texts(config)
        for prompt in prompts:  # Refuse a bad prompt now, not an hour into the run.
            encode(texts.tokenizer, prompt)
        fresh = RunRecord(checkpoint.name, checkpoint.identity, _digest(prompts))
        prompts = Random(0).sample(prompts, len(prompts))
        with closing(RunFolder(out, fresh, disk)) as folder, closing(Progress(seconds)) as progress:
            if not folder.record.finished:
                clock.add(folder.record.seconds)
                _Run(
                    config, checkpoint, texts, prompts, folder, seconds, clock, progress
                ).complete()
            folder.finish()
            return folder.record


@dataclass(frozen=True)
class _Run:
    config: EngineConfig
    checkpoint: Checkpoint
    texts: ModelTexts
    prompts: list[Prompt]
    folder: RunFolder
    seconds: float
    clock: Clock
    progress: Progress

    def complete(self) -> None:
        record = self.folder.record
        while True:
            if record.round_start is not None:
                try:
                    self._generate(record.round_start)
                    record.round_start = None
                finally:
                    self.folder.save_record(self.clock())
            self._train()
            if self.clock() >= self.seconds:
                return
            torch.cuda.empty_cache()  # The engine sizes its pool by what is free.
            record.round_start = max(self.folder.samples.sizes) + 1

    def _generate(self, round_start: int) -> None:
        record, samples, held_out = self.folder.record, self.folder.samples, self.folder.held_out
        deadline = record.training_seconds + GENERATING_SHARE * self.seconds
        stored = sum(size for number, size in samples.sizes.items() if number >= round_start)
        held = min(_HELD_OUT, max(len(self.prompts) // 10, 1)) if self.prompts else _HELD_OUT

        def keep(number: int, sample: Sample) -> None:
            nonlocal stored
            (held_out if number < held else samples).add(number, sample)
            stored += samples.sizes.get(number, 0)
            record.answers += 1
            record.tokens += len(sample.tokens)

        def ask(number: int) -> None:
            """Cycles through the prompts. `number` is the seed, so a repeat gets a new answer."""
            pool = self.prompts[:held] if number < held else self.prompts[held:]
            prompt = pool[(number - held) % len(pool)] if pool else None
            generator.ask(number, prompt, 0.0 if number < held else _TEMPERATURE)

        def is_over() -> bool:
            return self.clock() >= deadline or stored >= samples.capacity

        numbers = itertools.chain(
            (number for number in range(held) if number not in held_out.sizes),
            itertools.count(max(samples.sizes, default=held - 1) + 1),
        )
        taps = choose_taps(self.checkpoint)
        with closing(SampleGenerator(self.config, self.texts, taps, keep)) as generator:
            while not (samples and held_out and is_over()):
                while generator.has_room:
                    ask(next(numbers))
                generator.step()
                status = f"{record.answers:,} answers, {record.tokens:,} tokens"
                self.progress.show(self.clock(), "Generating", status)
                if self.clock() > record.seconds + _SECONDS_PER_RECORD:
                    self.folder.save_record(self.clock())
            generator.abort_running()

    def _train(self) -> None:
        record, clock = self.folder.record, self.clock
        generated = clock() - record.training_seconds  # Whatever was not training.
        deadline = min(generated / GENERATING_SHARE, self.seconds)
        # The training time of all rounds, over which the learning rate decays once.
        total = max(self.seconds - max(generated, GENERATING_SHARE * self.seconds), 1e-9)

        target = read_target(self.checkpoint)
        trainer = Trainer(target, self._device())
        if not self.folder.restore(trainer):
            trainer.initialize(self._shuffled())
            self._measure(trainer, target, generated)

        saved_at = clock()
        passes = itertools.chain.from_iterable(self._shuffled() for _ in itertools.count())
        for rows in trainer.batches(passes):
            loss = trainer.step(rows, record.training_seconds / total)
            record.training_seconds = clock() - generated
            self.progress.show(clock(), "Training", f"step {trainer.steps:,}, loss {loss:.2f}")
            is_over = clock() >= deadline
            measured_at = record.curve[-1].training_seconds if record.curve else 0.0
            if is_over or record.training_seconds >= measured_at + total / _MEASUREMENTS:
                self._measure(trainer, target, generated)
            if is_over or clock() >= saved_at + SECONDS_PER_CHECKPOINT:
                saved_at = clock()
                self.folder.save_checkpoint(trainer, saved_at)
            if is_over:
                return

    def _shuffled(self) -> Iterator[Sample]:
        samples = self.folder.samples
        numbers = samples.numbers()
        return (samples[numbers[i]] for i in torch.randperm(len(numbers)).tolist())

    def _measure(self, trainer: Trainer, target: Target, generated: float) -> None:
        record, held_out = self.folder.record, self.folder.held_out
        found = trainer.measure(held_out[number] for number in held_out.numbers())
        export_head(trainer.network, target, self.folder.path)
        record.training_seconds = self.clock() - generated
        evaluation = Evaluation(
            round(self.clock(), 1),
            round(record.training_seconds, 1),
            trainer.steps,
            round(found.first_token, 4),
            round(found.tokens_per_step, 3),
        )
        record.curve.append(evaluation)
        self.progress.report(evaluation)

    def _device(self) -> torch.device:
        if uses_gpu(self.config):
            torch.set_float32_matmul_precision("high")
            return torch.device("cuda")
        torch.set_num_threads(self.config.threads or default_threads())  # The engine set it to 1.
        return torch.device("cpu")


def _distinct(prompts: list[Prompt]) -> list[Prompt]:
    distinct = {json.dumps((p.messages, p.tools), sort_keys=True): p for p in prompts}
    if len(distinct) == 1:
        raise ConfigError(
            "--prompts holds only one prompt. Training needs at least two, and gains from "
            "thousands. Without --prompts, the model writes its own."
        )
    return list(distinct.values())


def _digest(prompts: list[Prompt]) -> str:
    contents = json.dumps([(prompt.messages, prompt.tools) for prompt in prompts], sort_keys=True)
    return hashlib.sha256(contents.encode()).hexdigest()
