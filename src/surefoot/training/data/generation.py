"""Generates samples: the engine answers prompts, and the target's hidden states are read out."""

from collections.abc import Callable, Sequence

import torch

from surefoot.core.config import EngineConfig
from surefoot.core.draws import Sampling
from surefoot.core.errors import ConfigError, InvalidRequest, RequestFailed
from surefoot.core.messages import Abort, Submit
from surefoot.core.sequence import Seq
from surefoot.engine.engine import Engine
from surefoot.frontend.requests.params import require_unicode
from surefoot.frontend.requests.processor import InputProcessor
from surefoot.frontend.text.model_text import ModelTexts
from surefoot.frontend.text.template import Chat
from surefoot.frontend.text.tokenizer import Tokenizer
from surefoot.models.model import FINAL
from surefoot.system.prompt_files import Prompt, user
from surefoot.training.data.samples import Sample
from surefoot.workers.head_states import slots_of
from surefoot.workers.start import open_worker

_MIN_CONTEXT = 32
_MAX_PROMPT_TOKENS = 1024
_MAX_ANSWER_TOKENS = 224  # Many short answers teach more than a few long ones.
_MAX_QUESTION_TOKENS = 96
_MIN_ANSWER_TOKENS = 3  # With fewer, there is no drafted token to check.


def encode(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    """A model without a chat template continues the text of a lone message."""
    text = prompt.messages[0].get("content")
    try:
        is_chat = bool(tokenizer.chat_template) or len(prompt.messages) > 1
        if is_chat or not isinstance(text, str):
            text = tokenizer.render(Chat(prompt.messages, prompt.tools))
        require_unicode("prompt", text)
        return tokenizer.encode(text, add_special_tokens=not is_chat) or tokenizer.encode("\n")
    except InvalidRequest as error:
        raise ConfigError(f"{prompt.origin}: {error}") from None


class SampleGenerator:
    """Calls `keep(number, sample)` for each finished answer, with the number given to `ask`."""

    def __init__(
        self,
        config: EngineConfig,
        texts: ModelTexts,
        taps: Sequence[int],
        keep: Callable[[int, Sample], None],
    ) -> None:
        self._worker = open_worker(config, taps=(*taps, FINAL))
        self._engine = Engine(config, self._worker)
        if self._engine.info.context_limit < _MIN_CONTEXT:
            self.close()
            raise ConfigError(f"Training needs a --max-model-len of at least {_MIN_CONTEXT}.")
        self._engine.on_end = self._ended
        vocabulary = InputProcessor(texts, self._engine.info).vocabulary()
        self._engine.handle(vocabulary)
        self._eos = vocabulary.eos_token_ids
        self._tokenizer = texts.tokenizer
        self._parts = len(taps) + 1
        self._keep = keep
        self._running: set[int] = set()
        # Prompts that the target is still writing, each with its answer's temperature.
        self._questions: dict[int, tuple[list[int], float]] = {}

    @property
    def has_room(self) -> bool:
        return len(self._running) < self._engine.info.config.max_num_seqs

    def ask(self, number: int, prompt: Prompt | None, temperature: float) -> None:
        """Without a prompt, the target first writes one."""
        if prompt:
            self._submit(number, encode(self._tokenizer, prompt), temperature, _MAX_ANSWER_TOKENS)
        else:
            self._questions[number] = [], temperature
            self._submit(number, self._question_opening(), 1.0, _MAX_QUESTION_TOKENS)

    def step(self) -> None:
        for update in self._engine.step().updates:
            if update.error:
                raise RequestFailed(f"The model could not answer a prompt: {update.error}")
            if update.finish:
                self._running.remove(update.id)
            if update.id in self._questions:
                tokens, temperature = self._questions[update.id]
                tokens += update.tokens
                if update.finish:
                    del self._questions[update.id]
                    text = self._tokenizer.decode(tokens, skip_special_tokens=True).strip()
                    self.ask(update.id, Prompt([user(text or "Hello")]), temperature)

    def abort_running(self) -> None:
        """Abort the running requests. Their partial answers become samples too."""
        self._engine.handle(Abort(sorted(self._running)))
        self._running.clear()

    def close(self) -> None:
        self._engine.close()

    def _submit(self, number: int, tokens: list[int], temperature: float, limit: int) -> None:
        context = self._engine.info.context_limit
        limit = min(limit, context // 2)
        half = min(_MAX_PROMPT_TOKENS, context - limit) // 2
        if len(tokens) > 2 * half:
            tokens = tokens[:half] + tokens[-half:]  # The chat template's tokens are at both ends.
        self._running.add(number)
        self._engine.handle(
            Submit(
                id=number,
                request=number,
                tokens=tokens,
                prompt_length=len(tokens),
                sampling=Sampling(temperature=temperature, min_p=0.002, seed=number),
                max_tokens=limit,
                min_tokens=min(_MIN_ANSWER_TOKENS, limit),
                stop_token_ids=self._eos,
            )
        )

    def _ended(self, seq: Seq) -> None:
        prompt_length = seq.submit.prompt_length
        if seq.id not in self._questions and seq.computed >= prompt_length + _MIN_ANSWER_TOKENS:
            assert self._worker.states
            states = self._worker.states.read(slots_of(seq.pages, 0, seq.computed))
            states = states.to("cpu", torch.bfloat16).unflatten(1, (self._parts, -1))
            self._keep(
                seq.id, Sample(torch.tensor(seq.tokens[: seq.computed]), prompt_length, states)
            )

    def _question_opening(self) -> list[int]:
        """The template up to where a user's words begin, or else the start of a document."""
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            return tokenizer.encode("") or self._eos[:1] or tokenizer.encode("\n")
        mark = "\ue000"
        return tokenizer.encode(tokenizer.render(Chat([user(mark)])).partition(mark)[0], False)
