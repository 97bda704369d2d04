"""The parameters and results of `LLM.beam_search`, in vLLM's shapes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from surefoot.core.errors import RequestFailed
from surefoot.frontend.requests.outputs import FinishReason, Logprobs, RequestOutput
from surefoot.frontend.requests.params import MAX_N, SamplingParams, integer
from surefoot.frontend.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from surefoot.frontend.structured import StructuredOutputsParams


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # As in vLLM, it does not change which beams are best.
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False  # As in vLLM, `tokens` keep their EOS either way.
    structured_outputs: "StructuredOutputsParams | None" = None


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # The prompt's, and then the generated ones.
    logprobs: list[Logprobs]  # One for each generated token.
    cum_logprob: float
    text: str  # Of all of `tokens`.
    finish_reason: FinishReason | None
    stop_reason: int | str | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # Best first.


def as_sampling_params(params: BeamSearchParams) -> SamplingParams:
    width = integer("beam_width", params.beam_width, 1, MAX_N)
    return SamplingParams(
        use_beam_search=True,
        n=width,
        logprobs=2 * width,
        max_tokens=params.max_tokens,
        ignore_eos=params.ignore_eos,
        length_penalty=params.length_penalty,
        structured_outputs=params.structured_outputs,
    )


def as_beams(output: RequestOutput, tokenizer: Tokenizer) -> BeamSearchOutput:
    if output.error:
        raise RequestFailed(f"Prompt {output.prompt_index}: {output.error}")
    sequences = []
    for beam in output.outputs:
        tokens = output.prompt_token_ids + beam.token_ids
        logprobs, total = list(beam.logprobs or ()), beam.cumulative_logprob or 0.0
        text = tokenizer.decode(tokens)
        sequences.append(
            BeamSearchSequence(tokens, logprobs, total, text, beam.finish_reason, beam.stop_reason)
        )
    return BeamSearchOutput(sequences)
