"""The causal convolution and linear attention, for chains, trees and replays.

`surefoot.backends.cuda.scans` describes `scans`. One compiled `scan_states` serves chains, trees
and replays alike, and takes one token at a time. So a state's bits depend on its tokens alone.

A launch for a replay covers many layers, along the grid's last axis. `offsets` holds the distance
of each layer's `states` and `scratch` from those given.
"""

import triton
import triton.language as tl

from surefoot.backends.cuda import scans as layout
from surefoot.backends.cuda.kernels import overlap
from surefoot.backends.cuda.kernels.rowwise import activated, tile
from surefoot.core.batch import ZERO_STATE

_ROWS, _SAVES = tl.constexpr(layout.ROWS), tl.constexpr(layout.SAVES)
_CHAINS, _HEADER = tl.constexpr(layout.CHAINS), tl.constexpr(layout.HEADER)
_STEP, _SAVE = tl.constexpr(len(layout.Step._fields)), tl.constexpr(len(layout.Save._fields))
_SCAN = tl.constexpr(len(layout.Scan._fields))
_ZERO_STATE = tl.constexpr(ZERO_STATE)


@triton.jit
def _inputs_at(source, own, scratch, width):
    """Where a step's inputs are: among the pass's own rows, or in a scratch slot."""
    index = tl.where(source >= 0, source, ~source).to(tl.int64)
    return tl.where(source >= 0, own, scratch) + index * width


@triton.jit
def _scan_at(scans, list_at, index):
    """A scan's state, its steps, its saves and how many those are."""
    scan = scans + tl.load(scans + list_at) + index * _SCAN
    saves = scans + tl.load(scans + _SAVES) + tl.load(scan + 2) * _SAVE
    steps = scans + _HEADER + tl.load(scan + 1) * _STEP
    return tl.load(scan).to(tl.int64), steps, saves, tl.load(scan + 3)


@triton.jit(do_not_specialize=["rows"])
def convolve(
    x,
    weight,
    bias,
    states,
    scratch,
    scans,
    out,
    rows,
    width,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Each row follows its parents back, into the state. This changes no state."""
    overlap.begin()
    row, column, mask = tile(rows, width, ROWS, COLUMNS)
    valid, inside = row < tl.load(scans + _ROWS), column < width
    value = tl.load(x + row * width + column, valid & inside, 0.0)
    slot = tl.load(scans + _HEADER + row * _STEP + 2, valid, -1).to(tl.int64)
    total = value * tl.load(weight + (TAPS - 1) * width + column, inside, 0.0)

    step, held = row, tl.full((ROWS, 1), TAPS - 1, tl.int32)  # `held` indexes the state's inputs.
    for back in tl.static_range(1, TAPS):
        parent = tl.load(scans + _HEADER + step * _STEP + 1, valid & (step >= 0), 0)
        step = tl.where(step >= 0, parent.to(tl.int64), step)
        held -= (step < 0).to(tl.int32)
        state = _ZERO_STATE - 1 - step
        source = tl.load(scans + _HEADER + step * _STEP, valid & (step >= 0), 0)
        at = _inputs_at(source, x, scratch, width)
        at = tl.where(step >= 0, at, states + (state * (TAPS - 1) + held) * width)
        earlier = tl.load(at + column, valid & inside & (state != _ZERO_STATE), 0.0)
        tap = tl.load(weight + (TAPS - 1 - back) * width + column, inside, 0.0)
        total = tl.fma(earlier, tap, total)
    if bias is not None:
        total += tl.load(bias + column, inside, 0.0)
    tl.store(out + row * width + column, activated(total, ACTIVATION), mask)
    tl.store(scratch + slot * width + column, value, inside & (slot >= 0))


@triton.jit
def save_inputs(
    x,
    states,
    scratch,
    offsets,
    scans,
    width,
    HELD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Save a convolution's states. Each is its last HELD inputs, the oldest first."""
    overlap.begin()
    offset = tl.multiple_of(tl.load(offsets + tl.program_id(2)), 16)
    states, scratch = states + offset, scratch + offset
    held = tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (held < HELD) & (column < width)
    for index in range(tl.program_id(1), tl.load(scans + _CHAINS + 1), tl.num_programs(1)):
        state, steps, saves, count = _scan_at(scans, _CHAINS, index)
        for save in range(count):
            step = tl.load(saves + save * _SAVE) - HELD + held
            slot = tl.load(saves + save * _SAVE + 1).to(tl.int64)
            source = tl.load(steps + step * _STEP, (step >= 0) & (held < HELD), 0)
            at = _inputs_at(source, x, scratch, width)
            at = tl.where(step >= 0, at, states + (state * HELD + HELD + step) * width)
            inputs = tl.load(at + column, mask & ((step >= 0) | (state != _ZERO_STATE)), 0.0)
            tl.debug_barrier()  # Every thread has read the state that may now be replaced.
            tl.store(states + (slot * HELD + held) * width + column, inputs, mask & (slot >= 0))


@triton.jit
def _softplus(x):
    """`log1p` is spelled out. The quotient undoes the rounding of `1 + small`."""
    small = tl.exp(-tl.abs(x))
    total = 1 + small
    log1p = tl.where(total == 1, small, tl.log(total) * (small / (total - 1)))
    return tl.where(x < 0, 0.0, x) + log1p


@triton.jit
def _store_record(places, at, value, mask):
    """In the row's own record and, for a draft row, in its scratch slot."""
    record, valid, kept, is_draft = places
    tl.store(record + at, value, mask & valid)
    tl.store(kept + at, value, mask & is_draft)


@triton.jit(do_not_specialize=["rows"])
def prepare_scan(
    qkv,
    gates,
    a,
    dt_bias,
    least_dt,
    most_dt,
    scans,
    queries,
    records,
    scratch,
    out,
    rows,
    DELTA: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RECORD: tl.constexpr,
    ROWS: tl.constexpr,
):
    """All that needs no state, for one key head and the heads that share it.

    A row's record holds what updates a state: the k of all key heads, the v of all heads, each
    head's decay, and each head's rate, which is `sigmoid(b)` or `dt`. Padding gets zeros in `out`.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    overlap.begin()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    valid, inputs = row < tl.load(scans + _ROWS), qkv + row * (2 * KEYS + VALUES)
    slot = tl.load(scans + _HEADER + row * _STEP + 2, valid, -1).to(tl.int64)
    places = records + row * RECORD, valid, scratch + slot * RECORD, slot >= 0

    at, inside = _part(KEY_DIM)
    q = tl.load(inputs + at, valid & inside, 0.0)
    k = tl.load(inputs + KEYS + at, valid & inside, 0.0)
    if DELTA:
        q *= tl.rsqrt((tl.sum(q * q, 1) + 1e-6) * KEY_DIM)[:, None]
        k *= tl.rsqrt(tl.sum(k * k, 1) + 1e-6)[:, None]
    tl.store(queries + row * KEYS + at, q, valid & inside)
    _store_record(places, at, k, inside)

    at, inside = _part(GROUP * VALUE_DIM)
    _store_record(places, KEYS + at, tl.load(inputs + 2 * KEYS + at, valid & inside, 0.0), inside)
    tl.store(out + row * VALUES + at, 0.0, ~valid & (row < rows) & inside)

    head, inside = _part(GROUP)
    gates += row * (2 * HEADS if DELTA else HEADS) + head
    dt = _softplus(tl.load(gates, valid & inside, 0.0) + tl.load(dt_bias + head, inside, 0.0))
    dt = tl.where(dt < least_dt, least_dt, tl.where(dt > most_dt, most_dt, dt))
    rate = activated(tl.load(gates + HEADS, valid & inside, 0.0), "sigmoid") if DELTA else dt
    _store_record(places, KEYS + VALUES + head, tl.exp(tl.load(a + head, inside, 0.0) * dt), inside)
    _store_record(places, KEYS + VALUES + HEADS + head, rate, inside)


@triton.jit
def _part(SIZE: tl.constexpr):
    """The columns of this program's key head, if each has SIZE of them."""
    within = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    return tl.program_id(1) * SIZE + within, within < SIZE


@triton.jit
def _load_slices(at, wanted, KEY_DIM: tl.constexpr, SLICE: tl.constexpr):
    """A tuple of slices of SLICE keys. Summing over the tuple takes one `fma` per product."""
    key, slices = tl.arange(0, SLICE)[None, :], ()
    for first in tl.static_range(0, KEY_DIM, SLICE):
        slices += (tl.load(at + first + key, wanted & (first + key < KEY_DIM), 0.0),)
    return slices


@triton.jit
def _read(state, vector):
    """`vector @ state`."""
    products = state[0] * vector[0]
    for i in tl.static_range(1, len(state)):
        products = tl.fma(state[i], vector[i], products)
    return tl.sum(products, 1)[:, None]


@triton.jit(do_not_specialize=["list_at"], do_not_specialize_on_alignment=["d"])
def scan_states(
    queries,
    records,
    out,
    d,
    states,
    scratch,
    offsets,
    scans,
    list_at,
    DELTA: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RECORD: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICE: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Work through a list of scans, with COLUMNS value columns of one head's state in registers.

    A state is [heads, value_dim, key_dim]. Columns are independent, and a program is one warp, so
    no sum leaves it. A row that lies on several paths is written by each, with the same bits.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    BLOCKS: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    overlap.begin()
    offset = tl.multiple_of(tl.load(offsets + tl.program_id(2)), 16)
    head, key = tl.program_id(0) // BLOCKS, tl.arange(0, SLICE)[None, :]
    column = (tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    inside, value_at = column < VALUE_DIM, head * VALUE_DIM + column
    key_at, gate_at = head // (HEADS // KEY_HEADS) * KEY_DIM, KEYS + VALUES + head + column * 0
    states, scratch = states + offset + value_at * KEY_DIM, scratch + offset
    if not DELTA:
        skip = tl.load(d + head)

    for index in range(tl.program_id(1), tl.load(scans + list_at + 1), tl.num_programs(1)):
        slot, steps, saves, count = _scan_at(scans, list_at, index)
        wanted = inside & (slot != _ZERO_STATE)
        state, taken = _load_slices(states + slot * (VALUES * KEY_DIM), wanted, KEY_DIM, SLICE), 0
        for save in range(count):
            stop = tl.load(saves + save * _SAVE)
            for step in tl.range(taken, stop, num_stages=STAGES):
                source = tl.load(steps + step * _STEP)
                record, row = _inputs_at(source, records, scratch, RECORD), source.to(tl.int64)
                k = _load_slices(record + key_at, True, KEY_DIM, SLICE)
                q = _load_slices(queries + row * KEYS + key_at, row >= 0, KEY_DIM, SLICE)
                v = tl.load(record + KEYS + value_at, inside, 0.0)
                decay, rate = tl.load(record + gate_at), tl.load(record + gate_at + HEADS)

                change = rate * (v - decay * _read(state, k) if DELTA else v)
                updated = ()
                for i in tl.static_range(len(state)):
                    updated += (tl.fma(k[i], change, state[i] * decay),)
                state = updated
                result = _read(state, q)
                if not DELTA:
                    result += skip * v
                tl.store(out + row * VALUES + value_at, result, inside & (row >= 0))

            slot, taken = tl.load(saves + save * _SAVE + 1).to(tl.int64), stop
            if slot >= 0:
                for i in tl.static_range(len(state)):
                    at = states + slot * (VALUES * KEY_DIM) + i * SLICE + key
                    tl.store(at, state[i], inside & (i * SLICE + key < KEY_DIM))
