"""Draws a token from each of some rows of logits. A program takes one chunk of one row.

The kernels run in the order of this file, on a copy of the row. Those for top_k and top_p run only
if a row has either, and those for noise only if a row has a temperature. No sum has an order that
depends on other rows, or on which program runs first.

For top_k and top_p, a coarse histogram finds the values among which the cutoff lies. Those are
copied to a shortlist, where one program finds the cutoff. So they read the row only twice.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda.kernels import overlap
from surefoot.core import draws

CHUNK = tl.constexpr(4096)
BINS = tl.constexpr(16)
NEG_INF = tl.constexpr(-float("inf"))
NO_TOKEN = tl.constexpr(2**31 - 1)
_INFINITY = tl.constexpr(float("inf"))
_NOT_FINITE = tl.constexpr(draws.NOT_FINITE)
_NONE_ALLOWED = tl.constexpr(draws.NONE_ALLOWED)
_HISTOGRAM_RANGE = tl.constexpr(32.0)  # Logits further below the best all fall into the last bin.

# The int32 words that describe a draw, at the start of the packet. `_AT` is an offset in it.
ROW, VOCAB_SIZE, TOP_K, KEY_LOW, KEY_HIGH, KEEP_NOISE = map(tl.constexpr, range(6))
TEMPERATURE, LOG_MIN_P, TOP_P = map(tl.constexpr, range(6, 9))
MASKED, MASK_AT, MASK_BITS, BIASES_AT, BIASES = map(tl.constexpr, range(9, 14))
HISTORY_AT, HISTORY, PROMPT_LENGTH = map(tl.constexpr, range(14, 17))
REPETITION, FREQUENCY, PRESENCE, DRAW_WORDS = map(tl.constexpr, range(17, 21))

# The float32 stats of a chunk. Counts and token ids are exact in them.
_PEAK, _LEAST = map(tl.constexpr, range(2))  # The max (+inf if a logit is not finite), the min.
_BEST, _BEST_TOKEN = map(tl.constexpr, range(2, 4))  # With noise, if there is any.
_LOW, _HIGH, _LISTED_AT = map(tl.constexpr, range(4, 7))  # What goes to the shortlist, and where.
_LISTED, _MASS_ABOVE, _MASS = map(tl.constexpr, range(7, 10))  # Of the whole row.
_COUNTS, _MASSES, CHUNK_WORDS = (tl.constexpr(10 + i * BINS.value) for i in range(3))


@triton.jit
def load_float(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def argmax(values, tokens):
    """The largest value, and the lowest token that has it."""
    peak = tl.max(values, 0)
    return peak, tl.min(tl.where(values == peak, tokens, NO_TOKEN), 0)


@triton.jit
def _locate(packet, copies, stats, size):
    """This program's draw, its row's copy, its tokens, and the stats of its row and its chunk."""
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row_stats = stats + index * ((size + CHUNK - 1) // CHUNK) * CHUNK_WORDS
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    draw, row = packet + index * DRAW_WORDS, copies + index * size
    return draw, row, token, row_stats, row_stats + chunk * CHUNK_WORDS


@triton.jit
def _of_chunks(word, size, other, CHUNKS: tl.constexpr):
    """One of the stats, for each chunk of a row."""
    chunk = tl.arange(0, CHUNKS)
    return tl.load(word + chunk * CHUNK_WORDS, chunk * CHUNK < size, other)


@triton.jit
def apply_rules(logits, marks, packet, copies, stats, size):
    """Copy the logits, with the mask, the biases and the penalties applied."""
    overlap.begin()
    draw, row, token, _, own_stats = _locate(packet, copies, stats, size)
    value = tl.load(logits + tl.load(draw + ROW).to(tl.int64) * size + token, token < size, 0.0)
    finite = tl.min((tl.abs(value) < _INFINITY).to(tl.int32), 0) != 0
    value = tl.where(token < tl.load(draw + VOCAB_SIZE), value, NEG_INF)
    if tl.load(draw + MASKED) != 0:
        mask, bits = packet + tl.load(draw + MASK_AT), tl.load(draw + MASK_BITS)
        allowed = tl.load(mask + token // 32, token < bits, 0) >> token % 32 & 1
        value = tl.where(allowed != 0, value, NEG_INF)
    if tl.load(draw + BIASES) > 0:
        value = _biased(value, token, row, size, packet + tl.load(draw + BIASES_AT), draw)
    if tl.load(draw + HISTORY) > 0:
        own_marks = marks + tl.program_id(0).to(tl.int64) * size
        value = _penalized(value, token, own_marks, size, packet + tl.load(draw + HISTORY_AT), draw)
    tl.store(row + token, value, token < size)

    peak, best = argmax(value, token)
    tl.store(own_stats + _PEAK, tl.where(finite, peak, _INFINITY))
    tl.store(own_stats + _LEAST, tl.min(tl.where(value > NEG_INF, value, _INFINITY), 0))
    tl.store(own_stats + _BEST, peak)
    tl.store(own_stats + _BEST_TOKEN, best.to(tl.float32))


@triton.jit
def _clamped(old, new):
    """No setting, however extreme, may make a logit infinite."""
    return tl.where(old == NEG_INF, old, tl.minimum(tl.maximum(new, -1e30), 1e30))


@triton.jit
def _is_own(token, size):
    """A draft's vocabulary may be the smaller one, so a token may lie past the row's end."""
    return (token >= 0) & (token < size) & (token // CHUNK == tl.program_id(1))


@triton.jit
def _biased(value, token, row, size, pairs, draw):
    """Each pair is a token, which no other pair has, and its bias. Minus infinity bans it."""
    count = tl.load(draw + BIASES)
    tl.store(row + token, value, token < size)
    tl.debug_barrier()
    for start in range(0, count, CHUNK):
        index = start + tl.arange(0, CHUNK)
        biased = tl.load(pairs + 2 * index, index < count, -1)
        own = _is_own(biased, size)
        bias = tl.load(pairs + 2 * index + 1, own, 0).to(tl.float32, bitcast=True)
        old = tl.load(row + biased, own, 0.0)
        tl.store(row + biased, tl.where(bias == NEG_INF, bias, _clamped(old, old + bias)), own)
    tl.debug_barrier()
    value = tl.load(row + token, token < size, NEG_INF)
    tl.debug_barrier()  # The caller writes the row again.
    return value


@triton.jit
def _penalized(old, token, marks, size, history, draw):
    """Apply the penalties. A token's mark is twice its output count, plus 1 if in the prompt."""
    length, prompt_length = tl.load(draw + HISTORY), tl.load(draw + PROMPT_LENGTH)
    tl.store(marks + token, 0, token < size)
    tl.debug_barrier()
    for start in range(0, length, CHUNK):
        index = start + tl.arange(0, CHUNK)
        seen = tl.load(history + index, index < length, -1)
        own = _is_own(seen, size)
        tl.atomic_or(marks + seen, 1, own & (index < prompt_length), sem="relaxed")
        tl.atomic_add(marks + seen, 2, own & (index >= prompt_length), sem="relaxed")
    tl.debug_barrier()
    mark = tl.load(marks + token, token < size, 0, cache_modifier=".cg")
    repetition, count = load_float(draw + REPETITION), (mark >> 1).to(tl.float32)
    # Triton's `/` is not rounded exactly, and would break ties that other backends keep.
    value = tl.where(old > 0, tl.div_rn(old, repetition), old * repetition)
    value -= tl.where(
        mark > 1, load_float(draw + FREQUENCY) * count + load_float(draw + PRESENCE), 0.0
    )
    return tl.where(mark > 0, _clamped(old, value), old)


@triton.jit
def _mode(draw, row_stats, size, CHUNKS: tl.constexpr):
    """The row's peak, whether it is sampled and not greedy, and whether it is also truncated."""
    peak = tl.max(_of_chunks(row_stats + _PEAK, size, NEG_INF, CHUNKS), 0)
    sampled = (tl.abs(peak) < _INFINITY) & (load_float(draw + TEMPERATURE) > 0)
    return (
        peak,
        sampled,
        sampled & ((tl.load(draw + TOP_K) < size) | (load_float(draw + TOP_P) < 1)),
    )


@triton.jit
def _scaled(draw, row, token, size, peak):
    """The chunk after the temperature and min_p. The row's best value is then zero."""
    value = (tl.load(row + token, token < size, NEG_INF) - peak) / load_float(draw + TEMPERATURE)
    return tl.where(value >= load_float(draw + LOG_MIN_P), value, NEG_INF)


@triton.jit
def _bin_width(draw, row_stats, size, peak, CHUNKS: tl.constexpr):
    least = tl.min(_of_chunks(row_stats + _LEAST, size, _INFINITY, CHUNKS), 0)
    return tl.minimum(peak - least, _HISTOGRAM_RANGE) / load_float(draw + TEMPERATURE) / BINS


@triton.jit
def _bin_floor(index, width):
    """The last bin takes every finite value, and the one before the first takes nothing."""
    floor = tl.where(index == BINS - 1, -3.4028234e38, (-1.0 - index) * width)
    return tl.where(index < 0, _INFINITY, floor)


@triton.jit
def histogram(packet, copies, stats, size, CHUNKS: tl.constexpr):
    """For each bin, the count and the mass of the chunk's values from its floor up."""
    overlap.begin()
    draw, row, token, row_stats, own_stats = _locate(packet, copies, stats, size)
    peak, _, truncated = _mode(draw, row_stats, size, CHUNKS)
    if truncated:
        value = _scaled(draw, row, token, size, peak)
        mass, width = tl.exp(value), _bin_width(draw, row_stats, size, peak, CHUNKS)
        for index in range(BINS):
            above = value >= _bin_floor(index, width)
            tl.store(own_stats + _COUNTS + index, tl.sum(tl.where(above, 1.0, 0.0), 0))
            tl.store(own_stats + _MASSES + index, tl.sum(tl.where(above, mass, 0.0), 0))


@triton.jit
def shortlist(shortlists, packet, copies, stats, size, CHUNKS: tl.constexpr):
    """List, in the order of their tokens, the values that `truncate` must decide on.

    For top_p alone, those are the bin in which the mass is reached. With top_k they are all from
    the bin in which the count is reached, since top_p then goes by the mass that top_k leaves.
    """
    overlap.begin()
    draw, row, token, row_stats, own_stats = _locate(packet, copies, stats, size)
    peak, _, truncated = _mode(draw, row_stats, size, CHUNKS)
    if truncated:
        chunk, bins = tl.arange(0, CHUNKS)[:, None], tl.arange(0, BINS)
        table, held = row_stats + chunk * CHUNK_WORDS + bins[None, :], chunk * CHUNK < size
        counts = tl.load(table + _COUNTS, held, 0.0)
        masses = tl.sum(tl.load(table + _MASSES, held, 0.0), 0)
        mass, top_k = tl.max(masses, 0), tl.load(draw + TOP_K)
        enough = tl.where(
            top_k < size, tl.sum(counts, 0) >= top_k, masses >= load_float(draw + TOP_P) * mass
        )
        last = tl.min(tl.where(enough, bins, BINS - 1), 0)
        kept = tl.where(top_k < size, -1, last - 1)  # The last bin that is kept whole.
        signs = tl.where(bins == last, 1.0, tl.where(bins == kept, -1.0, 0.0))
        counts = tl.sum(counts * signs[None, :], 1)
        at = tl.sum(tl.where(tl.arange(0, CHUNKS) < tl.program_id(1), counts, 0.0), 0)

        width = _bin_width(draw, row_stats, size, peak, CHUNKS)
        tl.store(own_stats + _LISTED, tl.sum(counts, 0))
        tl.store(own_stats + _MASS_ABOVE, tl.sum(tl.where(bins == kept, masses, 0.0), 0))
        tl.store(own_stats + _MASS, mass)
        low, high = _bin_floor(last, width), _bin_floor(kept, width)
        tl.store(own_stats + _LOW, low)
        tl.store(own_stats + _HIGH, high)
        tl.store(own_stats + _LISTED_AT, at)
        value = _scaled(draw, row, token, size, peak)
        entry, listed = _entries(shortlists, size, value, low, high, at)
        tl.store(entry, value, listed)


@triton.jit
def _entries(shortlists, size, value, low, high, at):
    """Where each value of a chunk is on its row's shortlist, and whether it is."""
    listed = (value >= low) & (value < high)
    place = at.to(tl.int32) + tl.cumsum(listed.to(tl.int32), 0) - 1
    return shortlists + tl.program_id(0).to(tl.int64) * size + place, listed


@triton.jit
def truncate(shortlists, packet, copies, stats, size, CHUNKS: tl.constexpr):
    """Set to -inf what top_k and top_p drop from a shortlist. One program takes a row."""
    overlap.begin()
    draw, _, _, row_stats, _ = _locate(packet, copies, stats, size)
    if _mode(draw, row_stats, size, CHUNKS)[2]:
        values = shortlists + tl.program_id(0).to(tl.int64) * size
        count, mass = tl.load(row_stats + _LISTED).to(tl.int32), tl.load(row_stats + _MASS)
        top_k, top_p = tl.load(draw + TOP_K), load_float(draw + TOP_P)
        if top_k < size:
            _keep_best(values, count, 0.0, top_k.to(tl.float32), False)
            mass = _measure(values, count, NEG_INF, True)[0]
        if top_p < 1:
            _keep_best(values, count, tl.load(row_stats + _MASS_ABOVE), top_p * mass, True)


@triton.jit
def _measure(values, count, cut, BY_MASS: tl.constexpr):
    """The count or mass of the values from `cut` up, the least of those, and the next below."""
    weight = tl.full((CHUNK,), 0, tl.float32)
    least = tl.full((CHUNK,), 0, tl.float32)
    most = tl.full((CHUNK,), NEG_INF, tl.float32)
    for start in range(0, count, CHUNK):
        index = start + tl.arange(0, CHUNK)
        value = tl.load(values + index, index < count, NEG_INF)
        above = (value >= cut) & (value > NEG_INF)
        weight += tl.where(above, tl.exp(value) if BY_MASS else 1.0, 0.0)
        least = tl.minimum(least, tl.where(above, value, 0.0))
        most = tl.maximum(most, tl.where(above, NEG_INF, value))
    return tl.sum(weight, 0), tl.min(least, 0), tl.max(most, 0)


@triton.jit
def _keep_best(values, count, given, needed, BY_MASS: tl.constexpr):
    """Keep the fewest best values that take a count or a mass from `given` to `needed`.

    The last one is found by halving an interval, whose ends always move to actual values.
    """
    low = _measure(values, count, NEG_INF, BY_MASS)[1]
    high = _measure(values, count, _INFINITY, BY_MASS)[2]
    above = tl.full((), given, tl.float32)  # The weight above `high`, which is not enough.
    while low < high:
        middle = 0.5 * low + 0.5 * high
        weight, least, most = _measure(values, count, tl.where(middle > low, middle, high), BY_MASS)
        enough = given + weight >= needed
        low = tl.where(enough, least, low)
        high = tl.where(enough, high, most)
        above = tl.where(enough, above, given + weight)

    each = tl.exp(low) if BY_MASS else 1.0
    earlier = 0
    for start in range(0, count, CHUNK):
        index = start + tl.arange(0, CHUNK)
        value = tl.load(values + index, index < count, NEG_INF)
        tied = (value == low).to(tl.int32)
        ahead = earlier + tl.cumsum(tied, 0) - tied
        fits = (ahead == 0) | (above + ahead.to(tl.float32) * each < needed)
        kept = (value > low) | ((value == low) & fits)
        tl.store(values + index, tl.where(kept, value, NEG_INF), index < count)
        earlier += tl.sum(tied, 0)
    tl.debug_barrier()


@triton.jit
def add_noise(shortlists, packet, copies, stats, size, CHUNKS: tl.constexpr):
    """Find the chunk's best token under Gumbel noise, and leave its final values in the copy."""
    overlap.begin()
    draw, row, token, row_stats, own_stats = _locate(packet, copies, stats, size)
    peak, sampled, truncated = _mode(draw, row_stats, size, CHUNKS)
    if sampled:
        value = _scaled(draw, row, token, size, peak)
        if truncated:
            low, high = tl.load(own_stats + _LOW), tl.load(own_stats + _HIGH)
            at = tl.load(own_stats + _LISTED_AT)
            entry, listed = _entries(shortlists, size, value, low, high, at)
            value = tl.where(value >= high, value, tl.load(entry, listed, NEG_INF))
        noisy = value + _noise(token, tl.load(draw + KEY_LOW), tl.load(draw + KEY_HIGH))
        tl.store(row + token, tl.where(tl.load(draw + KEEP_NOISE) != 0, noisy, value), token < size)
        best, best_token = argmax(noisy, token)
        tl.store(own_stats + _BEST, best)
        tl.store(own_stats + _BEST_TOKEN, best_token.to(tl.float32))


@triton.jit
def _mix(h):
    """The finalizer of MurmurHash3."""
    h = (h ^ h >> 16) * 0x85EBCA6B
    h = (h ^ h >> 13) * 0xC2B2AE35
    return h ^ h >> 16


@triton.jit
def _noise(token, key_low, key_high):
    """The Gumbel noise that every backend computes."""
    bits = _mix(_mix(token.to(tl.uint32) ^ key_low.to(tl.uint32)) + key_high.to(tl.uint32))
    v = (bits >> 16).to(tl.float32) * 2.0**-16 + ((bits & 0xFFFF).to(tl.float32) + 0.5) * 2.0**-32
    v = tl.minimum(v, 1 - 2.0**-24)
    # The largest noise comes from the smallest v, whose digits 1 - v would lose.
    series = ((((0.2 * v + 0.25) * v + 1 / 3) * v + 0.5) * v + 1) * v
    return -tl.log(tl.where(v < 2.0**-4, series, -tl.log(1 - v)))


@triton.jit
def pick_tokens(answers, packet, copies, stats, size, CHUNKS: tl.constexpr):
    """Write each row's token, and after all those, what was subtracted from each row's copy."""
    overlap.begin()
    draw, _, _, row_stats, _ = _locate(packet, copies, stats, size)
    peak, sampled, _ = _mode(draw, row_stats, size, CHUNKS)
    tokens = _of_chunks(row_stats + _BEST_TOKEN, size, 0.0, CHUNKS).to(tl.int32)
    _, token = argmax(_of_chunks(row_stats + _BEST, size, NEG_INF, CHUNKS), tokens)
    token = tl.where(
        peak == _INFINITY, _NOT_FINITE, tl.where(peak == NEG_INF, _NONE_ALLOWED, token)
    )
    offset = tl.where(sampled, peak / load_float(draw + TEMPERATURE), 0.0)
    tl.store(answers + tl.program_id(0), token)
    tl.store(answers + tl.num_programs(0) + tl.program_id(0), offset.to(tl.int32, bitcast=True))
