"""A run: generate, then train, in rounds of as many answers as the disk may hold."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from random import Random

import torch
from msgspec.structs import replace

from surefoot.backends import uses_gpu
from surefoot.backends.cpu.threads import default_threads
from surefoot.checkpoints import Checkpoint, open_checkpoint
from surefoot.core.config import EngineConfig
from surefoot.frontend.texts import ModelTexts, load_texts
from surefoot.training.answers import Answerer, encode
from surefoot.training.clock import Clock
from surefoot.training.folder import Folder, Point, Record
from surefoot.training.progress import Progress
from surefoot.training.prompts import Prompt
from surefoot.training.publish import publish
from surefoot.training.samples import Sample, Samples
from surefoot.training.target import Target, choose_taps, read_target
from surefoot.training.trainer import Trainer

_GENERATING_SHARE = 0.5  # Of the time.
_TEMPERATURE = 0.5  # Greedy answers repeat themselves, and so teach less.
_HELD_OUT = 32
_MEASUREMENTS = 8
_SECONDS_PER_RECORD = 10.0
_SECONDS_PER_CHECKPOINT = 120.0


def train_draft(
    config: EngineConfig, prompts: list[Prompt] | None, out: Path, seconds: float, disk: int
) -> Record:
    """Train a head into `out`, or go on with the run that is there.

    `seconds` covers all starts of the run, and `disk` bounds the bytes of stored states.
    """
    config = replace(config, speculation=False)  # A full batch has no rows to spare.
    with closing(Clock()) as clock:
        checkpoint = open_checkpoint(config.model, config.revision, config.download_dir)
        texts = load_texts(config)
        for prompt in prompts or ():  # Now, rather than when its turn comes.
            encode(texts.tokenizer, prompt)
        fresh = Record(checkpoint.name, checkpoint.identity, _digest(prompts or []))
        with closing(Folder(out, fresh)) as folder:
            if not folder.record.finished:
                clock.add(folder.record.seconds)
                with closing(Progress(seconds)) as progress:
                    run = _Run(
                        config, checkpoint, texts, prompts, folder, seconds, disk, clock, progress
                    )
                    run.complete()
            folder.finish()
            return folder.record


class _Run:
    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        texts: ModelTexts,
        prompts: list[Prompt] | None,
        folder: Folder,
        seconds: float,
        disk: int,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._config, self._checkpoint, self._texts = config, checkpoint, texts
        self._folder, self._record = folder, folder.record
        self._seconds, self._disk = seconds, disk
        self._clock, self._progress = clock, progress
        self._prompts = prompts and Random(0).sample(prompts, len(prompts))
        self._held_count = min(_HELD_OUT, max(len(prompts) // 10, 1)) if prompts else _HELD_OUT
        self._held_out = Samples(folder.work / "held-out")
        self._samples = Samples(folder.work / "samples", disk)

    def complete(self) -> None:
        while True:
            if self._record.round_start is not None:
                try:
                    self._generate(self._record.round_start)
                    self._record.round_start = None
                finally:
                    self._save_record()
            self._train()
            if self._clock() >= self._seconds:
                return
            torch.cuda.empty_cache()  # The engine sizes its pool by what is free.
            self._record.round_start = max(self._samples.sizes) + 1

    # Generating

    def _generate(self, round_start: int) -> None:
        samples, record = self._samples, self._record
        deadline = record.training_seconds + _GENERATING_SHARE * self._seconds
        stored = sum(size for number, size in samples.sizes.items() if number >= round_start)

        def keep(number: int, sample: Sample) -> None:
            nonlocal stored
            kept = self._held_out if number < self._held_count else samples
            kept.add(number, sample)
            stored += samples.sizes.get(number, 0)
            record.answers += 1
            record.tokens += len(sample.tokens)

        numbers = itertools.chain(
            (number for number in range(self._held_count) if number not in self._held_out.sizes),
            itertools.count(max(samples.sizes, default=self._held_count - 1) + 1),
        )
        taps = choose_taps(self._checkpoint)
        with closing(Answerer(self._config, self._texts, taps, keep)) as answerer:
            while not (samples and self._held_out) or (
                self._clock() < deadline and stored < self._disk
            ):
                while answerer.has_room:
                    number = next(numbers)
                    temperature = 0.0 if number < self._held_count else _TEMPERATURE
                    answerer.ask(number, self._prompt(number), temperature)
                answerer.step()
                status = f"{record.answers:,} answers, {record.tokens:,} tokens"
                self._progress.show(self._clock(), "Generating", status)
                if self._clock() > record.seconds + _SECONDS_PER_RECORD:
                    self._save_record()
            answerer.cut_short()

    def _prompt(self, number: int) -> Prompt | None:
        """Once all prompts are answered they come again, and get other answers."""
        if not self._prompts:
            return None
        held = self._held_count
        index = number if number < held else held + (number - held) % (len(self._prompts) - held)
        return self._prompts[index]

    # Training

    def _train(self) -> None:
        record, clock = self._record, self._clock
        generated = clock() - record.training_seconds  # All else counts as generating.
        total = self._seconds - max(generated, _GENERATING_SHARE * self._seconds)
        deadline = min(generated / _GENERATING_SHARE, self._seconds)

        target = read_target(self._checkpoint)
        trainer = Trainer(target, self._device())
        if state := self._folder.checkpoint():
            trainer.restore(state)
        else:
            trainer.start(self._shuffled())
            record.training_seconds = clock() - generated
            self._measure(trainer, target)
        del state

        saved_at = clock()
        passes = itertools.chain.from_iterable(self._shuffled() for _ in itertools.count())
        for rows in trainer.batches(passes):
            loss = trainer.step(rows, record.training_seconds / max(total, 1e-9))
            record.training_seconds = clock() - generated
            self._progress.show(clock(), "Training", f"step {trainer.steps:,}, loss {loss:.2f}")
            measured_at = record.curve[-1].training_seconds if record.curve else 0.0
            is_over = clock() >= deadline
            if is_over or record.training_seconds >= measured_at + total / _MEASUREMENTS:
                self._measure(trainer, target)
            if is_over or clock() >= saved_at + _SECONDS_PER_CHECKPOINT:
                record.seconds = saved_at = clock()
                self._folder.save_checkpoint(trainer.state())
            if is_over:
                return

    def _shuffled(self) -> Iterator[Sample]:
        numbers = self._samples.numbers()
        return (self._samples[numbers[i]] for i in torch.randperm(len(numbers)).tolist())

    def _measure(self, trainer: Trainer, target: Target) -> None:
        found = trainer.measure(self._held_out[number] for number in self._held_out.numbers())
        publish(trainer.network, target, self._folder.path)
        point = Point(
            round(self._clock(), 1),
            round(self._record.training_seconds, 1),
            trainer.steps,
            round(found.first_token, 4),
            round(found.tokens_per_step, 3),
        )
        self._record.curve.append(point)
        self._progress.report(point)

    def _device(self) -> torch.device:
        if uses_gpu(self._config):
            torch.set_float32_matmul_precision("high")
            return torch.device("cuda")
        torch.set_num_threads(self._config.threads or default_threads())  # The engine leaves one.
        return torch.device("cpu")

    def _save_record(self) -> None:
        self._record.seconds = self._clock()
        self._folder.save_record()


def _digest(prompts: list[Prompt]) -> str:
    contents = json.dumps([(prompt.messages, prompt.tools) for prompt in prompts], sort_keys=True)
    return hashlib.sha256(contents.encode()).hexdigest()
