"""The logprob and the rank of one token in each of some rows, and each row's best tokens."""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels import overlap
from surefoot.backends.cuda.kernels.sampler import CHUNK, NEG_INF, NO_TOKEN, argmax

# The words of a query. It is about a row of the logits or, if PROCESSED, of the sampler's copies.
# Its token is the one that was drawn for DRAW, or TOKEN if that is negative.
PROCESSED, ROW, DRAW, TOKEN, TOP, ASKED_AT, ASKED, ANSWER_AT = map(tl.constexpr, range(8))
QUERY_WORDS = tl.constexpr(8)
# The words of an answer. The top tokens follow, then their values, and then the values asked for.
FINITE, RANK, PEAK, LOG_MASS, VALUE, ANSWER_WORDS = map(tl.constexpr, range(6))
# The floats that are kept about a chunk. Its mass is that of exp(value - its own peak).
_FINITE, _BETTER, _PEAK, _MASS, CHUNK_WORDS = map(tl.constexpr, range(5))


@triton.jit
def _word(value):
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _locate(logits, copies, packet, queries_at, answers, stats, size):
    """This program's query, its row, the value of its token, and the stats of its chunks."""
    index = tl.program_id(0).to(tl.int64)
    query = packet + queries_at + index * QUERY_WORDS
    row = tl.where(tl.load(query + PROCESSED) != 0, copies, logits)
    row += tl.load(query + ROW).to(tl.int64) * size
    draw = tl.load(query + DRAW)
    token = tl.load(answers + draw, draw >= 0, 0) + tl.load(query + TOKEN)
    value = tl.load(row + token, (token >= 0) & (token < size), NEG_INF)
    return query, row, value, stats + index * ((size + CHUNK - 1) // CHUNK) * CHUNK_WORDS


@triton.jit(do_not_specialize=["queries_at"])
def logprob_stats(logits, copies, packet, queries_at, answers, stats, size):
    """A program takes one chunk of one row."""
    overlap.begin()
    _, row, own, stats = _locate(logits, copies, packet, queries_at, answers, stats, size)
    stats += tl.program_id(1) * CHUNK_WORDS
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    value = tl.load(row + token, token < size, NEG_INF)
    peak, finite = tl.max(value, 0), (tl.abs(value) < float("inf")) | (token >= size)
    tl.store(stats + _FINITE, tl.min(tl.where(finite, 1.0, 0.0), 0))
    tl.store(stats + _BETTER, tl.sum(tl.where(value > own, 1.0, 0.0), 0))
    tl.store(stats + _PEAK, peak)
    tl.store(stats + _MASS, tl.sum(tl.where(value > NEG_INF, tl.exp(value - peak), 0.0), 0))


@triton.jit(do_not_specialize=["queries_at"])
def finish_logprobs(logits, copies, packet, queries_at, answers, stats, size, CHUNKS: tl.constexpr):
    """A program joins the chunks of one row."""
    overlap.begin()
    query, row, own, stats = _locate(logits, copies, packet, queries_at, answers, stats, size)
    out, top = answers + tl.load(query + ANSWER_AT), tl.load(query + TOP)
    chunk = tl.arange(0, CHUNKS)
    stats, held = stats + chunk * CHUNK_WORDS, chunk * CHUNK < size
    peaks = tl.load(stats + _PEAK, held, NEG_INF)
    peak = tl.max(peaks, 0)
    mass = tl.sum(tl.load(stats + _MASS, held, 0.0) * tl.exp(peaks - peak), 0)
    tl.store(out + FINITE, tl.min(tl.load(stats + _FINITE, held, 1.0), 0).to(tl.int32))
    tl.store(out + RANK, 1 + tl.sum(tl.load(stats + _BETTER, held, 0.0), 0).to(tl.int32))
    tl.store(out + PEAK, _word(peak))
    tl.store(out + LOG_MASS, _word(tl.log(mass)))
    tl.store(out + VALUE, _word(own))
    out += ANSWER_WORDS

    # Each of the best is sought in the one chunk that must hold it.
    last, last_token = float("inf"), -1
    for place in range(top):
        best, within = argmax(peaks, chunk)
        token = tl.minimum(within, CHUNKS) * CHUNK + tl.arange(0, CHUNK)
        value = tl.load(row + token, token < size, NEG_INF)
        left = (value == best) & (token > tl.where(best < last, -1, last_token))
        last, last_token = best, tl.min(tl.where(left, token, NO_TOKEN), 0)
        left = (value < best) | ((value == best) & (token > last_token))
        peaks = tl.where(chunk == within, tl.max(tl.where(left, value, NEG_INF), 0), peaks)
        tl.store(out + place, last_token)
        tl.store(out + top + place, _word(best))

    asked, count = packet + tl.load(query + ASKED_AT), tl.load(query + ASKED)
    for start in range(0, count, CHUNK):
        index = start + tl.arange(0, CHUNK)
        token = tl.load(asked + index, index < count, -1)
        value = tl.load(row + token, (token >= 0) & (token < size), NEG_INF)
        tl.store(out + 2 * top + index, _word(value), index < count)
