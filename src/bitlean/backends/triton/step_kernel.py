"""The fused optimizer step, over many tensors. backends/reference/optimizer_step.py specifies it.

Tensors, shapes and scalars arrive in two tables, so none of them causes a compilation. SLOTS has
(kind, bits, is root, divisor or -1, code type, grid type) for each slot.
"""

import triton
import triton.language as tl

from bitlean.backends.triton import state_codes, update_rules
from bitlean.backends.triton.elements import bits_of, load_floats

# The columns of a job, in int64. Codes and grids of each slot follow.
FIRST_PROGRAM = tl.constexpr(0)
NUMBER = tl.constexpr(1)  # its row among the scalars, tallies and sums
PARAM = tl.constexpr(2)
GRAD = tl.constexpr(3)
GATE = tl.constexpr(4)
SEED = tl.constexpr(5)
ROWS = tl.constexpr(6)
ROW_LENGTH = tl.constexpr(7)
STATE = tl.constexpr(8)
JOB_WIDTH = tl.constexpr(14)

# In float64, after eight coefficients.
SCALARS = (
    *("grad_scale", "rate", "unscale", "l2", "direction_decay", "retention"),
    *("stochastic_rounding", "step", "skipped", "gain"),
)
SCALAR_WIDTH = tl.constexpr(8 + len(SCALARS))

BLOCKS_PER_PROGRAM = tl.constexpr(32)
_NO_BITS = tl.constexpr(0x7FFFFFFF)


@triton.jit
def _pointer(address: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(address).to(tl.pointer_type(TYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _sum_of_finite_squares(values: tl.tensor) -> tl.tensor:
    squares = values * values
    return tl.sum(tl.where(bits_of(squares) & _NO_BITS < 0x7F800000, squares, 0.0).to(tl.float64))


@triton.jit(do_not_specialize=["count"])
def step_jobs(
    jobs: tl.tensor,
    count: tl.tensor,
    scalars: tl.tensor,
    tallies: tl.tensor,
    sums: tl.tensor,
    RULE: tl.constexpr,
    SLOTS: tl.constexpr,
    STORAGE: tl.constexpr,
    WEIGHT: tl.constexpr,
    GRADIENT: tl.constexpr,
    GATED: tl.constexpr,
    ALIGNED: tl.constexpr,
    MEASURES: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """MEASURES changes nothing. It fills each program's `sums` and, for one grid per tensor, each
    job's `tallies`: per slot the greatest magnitude, the least nonzero one, and the old grid.
    """
    program, before, after = tl.program_id(0), count * 0, count
    while after - before > 1:
        middle = (before + after) // 2
        is_later = tl.load(jobs + middle * JOB_WIDTH + FIRST_PROGRAM) > program
        before, after = tl.where(is_later, before, middle), tl.where(is_later, middle, after)
    job = jobs + before * JOB_WIDTH
    number, row_length, seed = tl.load(job + NUMBER), tl.load(job + ROW_LENGTH), tl.load(job + SEED)
    param, grad_start = (
        _pointer(job + PARAM, WEIGHT, ALIGNED),
        _pointer(job + GRAD, GRADIENT, ALIGNED),
    )

    own = scalars + number * SCALAR_WIDTH
    c = ()
    for index in tl.static_range(8):
        c += (tl.load(own + index).to(tl.float32),)
    grad_scale = (tl.load(own + 8) * tl.load(own + 10)).to(tl.float32)
    rate, l2 = tl.load(own + 9).to(tl.float32), tl.load(own + 11).to(tl.float32)
    direction_decay, retention = tl.load(own + 12).to(tl.float32), tl.load(own + 13).to(tl.float32)
    dithers, phase = tl.load(own + 14) != 0, tl.load(own + 15).to(tl.int64) * 0x9E376A09

    # Blocks are counted in 32 bits, whose division is fast, and elements in 64.
    per_row = ((row_length + 255) // 256).to(tl.int32)
    first = (program - tl.load(job + FIRST_PROGRAM).to(tl.int32)) * BLOCKS_PER_PROGRAM
    end = tl.minimum(first + BLOCKS_PER_PROGRAM, tl.load(job + ROWS).to(tl.int32) * per_row)
    end = tl.where(tl.load(own + 16) != 0, first, end)
    lanes = tl.arange(0, 256)[None, :]
    param_sum, direction_sum = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    while first < end:
        blocks = first + tl.arange(0, BLOCKS)[:, None]
        column = (blocks % per_row).to(tl.int64) * 256
        starts = (blocks // per_row).to(tl.int64) * row_length + column
        lengths = tl.where(blocks < end, tl.minimum(row_length - column, 256), 0).to(tl.int32)
        if ALIGNED:
            starts, lengths = tl.multiple_of(starts, (16, 16)), tl.multiple_of(lengths, (16, 16))
        places, mask = starts + lanes, lanes < lengths
        weight, grad = load_floats(param + places, mask), load_floats(grad_start + places, mask)

        stored = ()
        for s in tl.static_range(len(SLOTS)):
            old = tl.load(
                _pointer(job + STATE + 2 * s, SLOTS[s][4], ALIGNED) + places, mask, other=0
            )
            if STORAGE != "FLOAT":
                old = old.to(tl.int32)
                if STORAGE == "NIBBLE_PAIRS":
                    old = old >> 4 if s == 0 else old & 15
                grids_start = _pointer(job + STATE + 2 * s + 1, SLOTS[s][5], False)
                if STORAGE != "TENSORWISE":
                    grids = tl.load(grids_start + blocks, blocks < end, other=0).to(tl.int32)
                elif MEASURES:
                    tl.store(tallies + number * 9 + 3 * s + 2, tl.load(grids_start).to(tl.int32))
                    grids = tl.load(grids_start).to(tl.int32) + blocks * 0
                else:  # another program may have stored the new one
                    grids = tl.load(tallies + number * 9 + 3 * s + 2) + blocks * 0
                old = state_codes.decode(old, grids, SLOTS[s][0], SLOTS[s][1])
            stored += (old,)
        state = ()
        for s in tl.static_range(len(SLOTS)):
            if SLOTS[s][2]:
                state += (stored[s] * stored[s],)
            elif SLOTS[s][3] >= 0:
                state += (stored[s] * stored[SLOTS[s][3]],)
            else:
                state += (stored[s],)

        grad = grad * grad_scale
        grad = tl.where(l2 != 0, grad + weight * l2, grad)
        direction, natural = update_rules.advance(RULE, c, grad, state)
        direction = tl.where(direction_decay != 0, direction + weight * direction_decay, direction)
        moved = weight * retention - direction * rate
        if GATED:
            closed = load_floats(_pointer(job + GATE, GRADIENT, ALIGNED) + places, mask) == 0
            direction, moved = tl.where(closed, 0.0, direction), tl.where(closed, weight, moved)
        noise = state_codes.noise_of(starts + seed, lanes, phase)
        if MEASURES:
            param_sum += _sum_of_finite_squares(weight)
            direction_sum += _sum_of_finite_squares(direction)
        else:
            if tl.float32 != WEIGHT:
                dithered = state_codes.round_stochastically(
                    moved, noise, 13 if tl.float16 == WEIGHT else 16
                )
                moved = tl.where(dithers, dithered, moved)
            tl.store(param + places, moved, mask)

        pairs = tl.zeros(places.shape, tl.int32)
        for s in tl.static_range(len(SLOTS)):
            fresh = natural[s]
            if SLOTS[s][2]:
                fresh = tl.sqrt_rn(fresh)
            elif SLOTS[s][3] >= 0:
                root = tl.sqrt_rn(natural[SLOTS[s][3]])
                fresh = tl.div_rn(fresh, update_rules.maximum(root, 2.0**-63))
            if GATED:
                fresh = tl.where(closed, stored[s], fresh)
            target = _pointer(job + STATE + 2 * s, SLOTS[s][4], ALIGNED) + places
            if STORAGE == "FLOAT":
                if not MEASURES:
                    tl.store(target, fresh, mask)
            else:
                fresh = tl.where(bits_of(fresh) & _NO_BITS < 247 << 23, fresh, 0.0)
                magnitudes = bits_of(fresh) & _NO_BITS
                high = tl.max(magnitudes, 1, keep_dims=True)
                low = tl.min(tl.where(magnitudes == 0, _NO_BITS, magnitudes), 1, keep_dims=True)
                tally = tallies + number * 9 + 3 * s
                if STORAGE == "TENSORWISE" and MEASURES:
                    tl.atomic_max(tally, tl.max(high))
                    tl.atomic_max(tally + 1, tl.min(low) ^ _NO_BITS)
                if not MEASURES:
                    if STORAGE == "TENSORWISE":
                        high = tl.load(tally) + blocks * 0
                        low = (tl.load(tally + 1) ^ _NO_BITS) + blocks * 0
                    chosen = state_codes.choose_grids(
                        fresh, low, high, SLOTS[s][0], SLOTS[s][1], STORAGE == "TENSORWISE"
                    )
                    codes = state_codes.encode(fresh, chosen, noise, SLOTS[s][0], SLOTS[s][1])
                    # Every warp must have read the old grids before one stores the new.
                    tl.debug_barrier()
                    wanted = blocks == 0 if STORAGE == "TENSORWISE" else blocks < end
                    grid_places = _pointer(job + STATE + 2 * s + 1, SLOTS[s][5], False) + blocks
                    tl.store(grid_places, chosen.to(SLOTS[s][5]), wanted)
                    if STORAGE == "NIBBLE_PAIRS":
                        pairs = pairs << 4 | codes
                    else:
                        tl.store(target, codes.to(SLOTS[s][4]), mask)
        if STORAGE == "NIBBLE_PAIRS" and not MEASURES:
            for s in tl.static_range(2):  # a caller may hold a copy for each slot
                tl.store(
                    _pointer(job + STATE + 2 * s, tl.int8, ALIGNED) + places,
                    pairs.to(tl.int8),
                    mask,
                )
        first += BLOCKS
    if MEASURES:
        tl.store(sums + 2 * program, param_sum)
        tl.store(sums + 2 * program + 1, direction_sum)


@triton.jit
def add_up_sums(jobs: tl.tensor, sums: tl.tensor, totals: tl.tensor) -> None:
    """In a fixed order, unlike atomic additions. `jobs` ends with a row for the end of the last."""
    job = jobs + tl.program_id(0) * JOB_WIDTH
    first, end = tl.load(job + FIRST_PROGRAM), tl.load(job + JOB_WIDTH + FIRST_PROGRAM)
    both, total = tl.arange(0, 2), tl.zeros((256, 2), tl.float64)
    while first < end:
        programs = first + tl.arange(0, 256)[:, None]
        total += tl.load(sums + 2 * programs + both[None, :], programs < end, other=0.0)
        first += 256
    tl.store(totals + 2 * tl.load(job + NUMBER) + both, tl.sum(total, 0))
