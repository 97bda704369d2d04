import tracemalloc

from surefoot.core.draws import Score
from surefoot.core.messages import Update
from tests.frontend.helpers import state_of

LENGTH = 200


def scored_output(**params):
    """An output with 21 logprobs at each position, and the bytes that it keeps."""
    state = state_of([7] * LENGTH, logprobs=20, prompt_logprobs=20, score_from=3, **params)

    def scores(count):
        top = [[-rank - i / 7 for rank in range(20)] for i in range(count)]
        return [Score(7, float("-inf"), 99, list(range(300, 320)), each) for each in top]

    tracemalloc.start()
    state.add_prompt_scores(scores(LENGTH - 4))
    state.samples[0].extend(Update(0, [7] * 16, scores=scores(16), finish="length"))
    output = state.whole()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return output, size


def test_flat_logprobs_read_the_same_in_a_fraction_of_the_memory():
    (plain, plain_size), (flat, flat_size) = scored_output(), scored_output(flat_logprobs=True)

    assert list(flat.prompt_logprobs) == plain.prompt_logprobs
    assert flat.prompt_logprobs[2:6] == plain.prompt_logprobs[2:6] != flat.prompt_logprobs[3:7]
    assert flat.prompt_logprobs[-1][7].decoded_token == plain.prompt_logprobs[-1][7].decoded_token
    assert flat.outputs == plain.outputs
    assert flat_size < plain_size / 5
