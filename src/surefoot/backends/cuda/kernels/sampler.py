"""Answers questions about rows of logits, with one program for each.

Questions and answers are 32-bit words, laid out by `surefoot.backends.cuda.sampler`. A program
edits a copy of its row in passes. Its threads read what others wrote, so a barrier ends each pass.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels import overlap
from surefoot.core import draws

CHUNK = tl.constexpr(4096)
_NOT_FINITE = tl.constexpr(draws.NOT_FINITE)
_NONE_ALLOWED = tl.constexpr(draws.NONE_ALLOWED)
_BARRED = tl.constexpr(-float("inf"))
_NO_TOKEN = tl.constexpr(2**31 - 1)


@triton.jit
def _real(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _word(real):
    return real.to(tl.int32, bitcast=True)


@triton.jit
def _changed(old, new):
    """No setting, however extreme, may make a logit infinite or bar a token."""
    return tl.where(old == _BARRED, old, tl.minimum(tl.maximum(new, -1e30), 1e30))


@triton.jit
def _copy_allowed(raw, row, size, vocab_size, mask, mask_bits):
    """Returns whether the logits are finite. Without a mask, `mask_bits` is negative."""
    sound = tl.full((CHUNK,), 1, tl.int32)
    for start in range(0, size, CHUNK):
        token = start + tl.arange(0, CHUNK)
        value = tl.load(raw + token, token < size, 0.0)
        sound &= (tl.abs(value) < float("inf")).to(tl.int32)
        bit = tl.load(mask + token // 32, token < mask_bits, 0) >> token % 32 & 1
        allowed = (token < vocab_size) & ((bit != 0) | (mask_bits < 0))
        tl.store(row + token, tl.where(allowed, value, _BARRED), token < size)
    tl.debug_barrier()
    return tl.min(sound, 0) != 0


@triton.jit
def _add_biases(row, pairs, count):
    """Each pair is a token, which no other pair has, and its bias. Minus infinity bans it."""
    for start in range(0, count, CHUNK):
        index = start + tl.arange(0, CHUNK)
        token = tl.load(pairs + 2 * index, index < count, 0)
        bias = tl.load(pairs + 2 * index + 1, index < count, 0).to(tl.float32, bitcast=True)
        value = tl.load(row + token, index < count, 0.0)
        value = tl.where(bias == _BARRED, bias, _changed(value, value + bias))
        tl.store(row + token, value, index < count)
    tl.debug_barrier()


@triton.jit
def _penalize(row, marks, size, history, length, prompt_length, repetition, frequency, presence):
    """A token's mark is twice its count in the output, plus one if the prompt has it."""
    for start in range(0, size, CHUNK):
        token = start + tl.arange(0, CHUNK)
        tl.store(marks + token, 0, token < size)
    tl.debug_barrier()
    for start in range(0, length, CHUNK):
        index = start + tl.arange(0, CHUNK)
        token = tl.load(history + index, index < length, -1)
        known = (token >= 0) & (token < size)  # A draft's vocabulary may be the smaller one.
        tl.atomic_or(marks + token, 1, known & (index < prompt_length), sem="relaxed")
        tl.atomic_add(marks + token, 2, known & (index >= prompt_length), sem="relaxed")
    tl.debug_barrier()
    for start in range(0, size, CHUNK):
        token = start + tl.arange(0, CHUNK)
        mark = tl.load(marks + token, token < size, 0, cache_modifier=".cg")
        old = tl.load(row + token, token < size, 0.0)
        # Triton's `/` is not rounded exactly, and would break ties that other backends keep.
        value = tl.where(old > 0, tl.div_rn(old, repetition), old * repetition)
        value -= tl.where(mark > 1, frequency * (mark >> 1).to(tl.float32) + presence, 0.0)
        tl.store(row + token, tl.where(mark > 0, _changed(old, value), old), token < size)
    tl.debug_barrier()


@triton.jit
def _peak(row, size):
    """The largest value, and the first token that has it."""
    best = tl.full((CHUNK,), _BARRED, tl.float32)
    holder = tl.full((CHUNK,), 0, tl.int32)
    for start in range(0, size, CHUNK):
        token = start + tl.arange(0, CHUNK)
        value = tl.load(row + token, token < size, _BARRED)
        holder = tl.where(value > best, token, holder)
        best = tl.maximum(best, value)
    return _best(best, holder)


@triton.jit
def _best(values, tokens):
    peak = tl.max(values, 0)
    return peak, tl.min(tl.where(values == peak, tokens, _NO_TOKEN), 0)


@triton.jit
def _weigh(row, size, cut, by_mass):
    """The count or mass of the values from `cut` up, the least of those, and the next below."""
    weight = tl.full((CHUNK,), 0, tl.float32)
    least = tl.full((CHUNK,), 0, tl.float32)
    most = tl.full((CHUNK,), _BARRED, tl.float32)
    for start in range(0, size, CHUNK):
        token = start + tl.arange(0, CHUNK)
        value = tl.load(row + token, token < size, _BARRED)
        above = (value >= cut) & (value > _BARRED)
        weight += tl.where(above, tl.where(by_mass, tl.exp(value), 1.0), 0.0)
        least = tl.minimum(least, tl.where(above, value, 0.0))
        most = tl.maximum(most, tl.where(above, _BARRED, value))
    return tl.sum(weight, 0), tl.min(least, 0), tl.max(most, 0)


@triton.jit
def _truncate(row, size, amount, by_mass):
    """Keep the fewest best tokens that reach a count, or a share of the mass. The peak is zero.

    The last one's value is found by halving an interval, whose ends always move to actual values.
    """
    total, low, _ = _weigh(row, size, _BARRED, by_mass)
    needed = tl.where(by_mass, amount * total, amount)
    high = 0.0
    beyond = 0.0  # The weight of the values above `high`, which is not enough.
    while low < high:
        middle = 0.5 * low + 0.5 * high
        weight, least, most = _weigh(row, size, tl.where(middle > low, middle, high), by_mass)
        enough = weight >= needed
        low = tl.where(enough, least, low)
        high = tl.where(enough, high, most)
        beyond = tl.where(enough, beyond, weight)

    each = tl.where(by_mass, tl.exp(low), 1.0)
    earlier = 0
    for start in range(0, size, CHUNK):
        token = start + tl.arange(0, CHUNK)
        value = tl.load(row + token, token < size, _BARRED)
        tied = (value == low).to(tl.int32)
        ahead = earlier + tl.cumsum(tied, 0) - tied
        fits = (ahead == 0) | (beyond + ahead.to(tl.float32) * each < needed)
        kept = (value > low) | ((value == low) & fits)
        tl.store(row + token, tl.where(kept, value, _BARRED), token < size)
        earlier += tl.sum(tied, 0)
    tl.debug_barrier()


@triton.jit
def _mix(h):
    """The finalizer of MurmurHash3."""
    h = (h ^ h >> 16) * 0x85EBCA6B
    h = (h ^ h >> 13) * 0xC2B2AE35
    return h ^ h >> 16


@triton.jit
def _noise(token, key_low, key_high):
    """The Gumbel noise that every backend computes."""
    bits = _mix(_mix(token.to(tl.uint32) ^ key_low) + key_high)
    v = (bits >> 16).to(tl.float32) * 2.0**-16 + ((bits & 0xFFFF).to(tl.float32) + 0.5) * 2.0**-32
    v = tl.minimum(v, 1 - 2.0**-24)
    # The largest noise comes from the smallest v, whose digits 1 - v would lose.
    series = ((((0.2 * v + 0.25) * v + 1 / 3) * v + 0.5) * v + 1) * v
    return -tl.log(tl.where(v < 2.0**-4, series, -tl.log(1 - v)))


@triton.jit(do_not_specialize=["questions_at", "words"])
def choose(logits, copies, marks, packet, questions_at, words, answers, size):
    """Answer a `Choice` with its token, and with what was taken from each value of its copy."""
    overlap.begin()
    index = tl.program_id(0).to(tl.int64)
    asked, row = packet + questions_at + index * words, copies + index * size
    raw = logits + tl.load(asked).to(tl.int64) * size
    mask, biases = packet + tl.load(asked + 2), packet + tl.load(asked + 4)
    history, length = packet + tl.load(asked + 6), tl.load(asked + 7)
    temperature = _real(asked + 16)

    finite = _copy_allowed(raw, row, size, tl.load(asked + 1), mask, tl.load(asked + 3))
    _add_biases(row, biases, tl.load(asked + 5))
    if length > 0:
        repetition, frequency, presence = _real(asked + 13), _real(asked + 14), _real(asked + 15)
        own = marks + index * size
        _penalize(
            row, own, size, history, length, tl.load(asked + 8), repetition, frequency, presence
        )
    peak, choice = _peak(row, size)

    offset = 0.0
    if finite & (peak > _BARRED) & (temperature > 0):
        offset, floor = peak / temperature, _real(asked + 17)
        for start in range(0, size, CHUNK):
            token = start + tl.arange(0, CHUNK)
            value = (tl.load(row + token, token < size, _BARRED) - peak) / temperature
            tl.store(row + token, tl.where(value >= floor, value, _BARRED), token < size)
        tl.debug_barrier()
        for by_mass in range(2):
            amount = tl.where(by_mass == 1, _real(asked + 18), tl.load(asked + 9).to(tl.float32))
            if amount < tl.where(by_mass == 1, 1, size):
                _truncate(row, size, amount, by_mass == 1)

        key_low, key_high = tl.load(asked + 10).to(tl.uint32), tl.load(asked + 11).to(tl.uint32)
        keep_noise = tl.load(asked + 12) != 0
        best = tl.full((CHUNK,), _BARRED, tl.float32)
        holder = tl.full((CHUNK,), 0, tl.int32)
        for start in range(0, size, CHUNK):
            token = start + tl.arange(0, CHUNK)
            value = tl.load(row + token, token < size, _BARRED) + _noise(token, key_low, key_high)
            tl.store(row + token, value, (token < size) & keep_noise)
            holder = tl.where(value > best, token, holder)
            best = tl.maximum(best, value)
        _, choice = _best(best, holder)

    choice = tl.where(finite, tl.where(peak > _BARRED, choice, _NONE_ALLOWED), _NOT_FINITE)
    tl.store(answers + 2 * index, choice)
    tl.store(answers + 2 * index + 1, _word(offset))


@triton.jit(do_not_specialize=["questions_at", "words"])
def describe(logits, copies, packet, questions_at, words, answers, size, CHUNKS: tl.constexpr):
    """Answer a `Description`: five words, the top tokens, their values, and those asked for."""
    overlap.begin()
    asked = packet + questions_at + tl.program_id(0) * words
    processed = tl.load(asked) != 0
    row = tl.where(processed, copies, logits) + tl.load(asked + 1).to(tl.int64) * size
    chosen, top, answer = tl.load(asked + 2), tl.load(asked + 4), answers + tl.load(asked + 7)
    subject = tl.load(answers + 2 * chosen, chosen >= 0, 0) + tl.load(asked + 3)
    own = tl.load(row + subject, (subject >= 0) & (subject < size), _BARRED)

    chunk = tl.arange(0, CHUNKS)
    peaks = tl.full((CHUNKS,), _BARRED, tl.float32)
    sound = tl.full((CHUNK,), 1, tl.int32)
    better = tl.full((CHUNK,), 0, tl.int32)
    for start in range(0, size, CHUNK):
        token = start + tl.arange(0, CHUNK)
        value = tl.load(row + token, token < size, _BARRED)
        sound &= ((tl.abs(value) < float("inf")) | (token >= size)).to(tl.int32)
        better += (value > own).to(tl.int32)
        peaks = tl.where(chunk == start // CHUNK, tl.max(value, 0), peaks)
    peak = tl.max(peaks, 0)
    mass = tl.full((CHUNK,), 0, tl.float32)
    for start in range(0, size, CHUNK):
        token = start + tl.arange(0, CHUNK)
        mass += tl.exp(tl.load(row + token, token < size, _BARRED) - peak)
    tl.store(answer, tl.min(sound, 0))
    tl.store(answer + 1, 1 + tl.sum(better, 0))
    tl.store(answer + 2, _word(peak))
    tl.store(answer + 3, _word(tl.log(tl.sum(mass, 0))))
    tl.store(answer + 4, _word(own))

    # Each of the best is sought in the one chunk that must hold it.
    last, last_token = float("inf"), -1
    for place in range(top):
        best, within = _best(peaks, chunk)
        token = tl.minimum(within, CHUNKS) * CHUNK + tl.arange(0, CHUNK)
        value = tl.load(row + token, token < size, _BARRED)
        left = (value == best) & (token > tl.where(best < last, -1, last_token))
        last, last_token = best, tl.min(tl.where(left, token, _NO_TOKEN), 0)
        left = (value < best) | ((value == best) & (token > last_token))
        peaks = tl.where(chunk == within, tl.max(tl.where(left, value, _BARRED), 0), peaks)
        tl.store(answer + 5 + place, last_token)
        tl.store(answer + 5 + top + place, _word(best))

    wanted, count = packet + tl.load(asked + 5), tl.load(asked + 6)
    for start in range(0, count, CHUNK):
        index = start + tl.arange(0, CHUNK)
        token = tl.load(wanted + index, index < count, -1)
        value = tl.load(row + token, (token >= 0) & (token < size), _BARRED)
        tl.store(answer + 5 + 2 * top + index, _word(value), index < count)
