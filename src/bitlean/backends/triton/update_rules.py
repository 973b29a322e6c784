"""Each mirrors, operation for operation, the rule of the same name in optim/.

A rule returns the direction and the new state.
"""

import triton
import triton.language as tl

NAMES = frozenset(
    [
        *("descent", "momentum", "nesterov", "lion", "adagrad", "adam", "amsgrad", "ademamix"),
        *("rmsprop", "rmsprop_momentum", "rmsprop_centered", "rmsprop_centered_momentum"),
    ]
)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _over_root(numerator: tl.tensor, square: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.div_rn(numerator, tl.sqrt_rn(square) + eps)


@triton.jit
def _adam(RULE: tl.constexpr, c: tl.tuple, grad: tl.tensor, state: tl.tuple) -> tl.tuple:
    first, second = state[0] * c[0] + grad * c[1], state[1] * c[2] + grad * grad * c[3]
    if RULE == "amsgrad":
        greatest = maximum(state[2], second)
        direction, fresh = _over_root(first, greatest, c[4]), (first, second, greatest)
    elif RULE == "ademamix":
        slow = state[2] * c[5] + grad * c[6]
        direction, fresh = _over_root(first + slow * c[7], second, c[4]), (first, second, slow)
    else:
        direction, fresh = _over_root(first, second, c[4]), (first, second)
    return direction, fresh


@triton.jit
def _rmsprop(RULE: tl.constexpr, c: tl.tuple, grad: tl.tensor, state: tl.tuple) -> tl.tuple:
    variance = state[0] * c[0] + grad * grad * c[1]
    fresh = (variance,)
    if RULE == "rmsprop_centered" or RULE == "rmsprop_centered_momentum":
        mean = state[1] * c[0] + grad * c[1]
        fresh += (mean,)
        variance = maximum(variance - mean * mean, 0.0)
    direction = _over_root(grad, variance, c[2])
    if RULE == "rmsprop_momentum" or RULE == "rmsprop_centered_momentum":
        direction = state[len(state) - 1] * c[3] + direction
        fresh += (direction,)
    return direction, fresh


@triton.jit
def advance(RULE: tl.constexpr, c: tl.tuple, grad: tl.tensor, state: tl.tuple) -> tl.tuple:
    if RULE == "descent":
        direction, fresh = grad, (grad,)  # no slot reads it
    elif RULE == "momentum" or RULE == "nesterov":
        buffer = state[0] * c[0] + grad * c[1]
        direction, fresh = (grad + buffer * c[0] if RULE == "nesterov" else buffer), (buffer,)
    elif RULE == "lion":
        blend = state[0] * c[0] + grad * c[1]
        sign = (blend > 0).to(tl.float32) - (blend < 0).to(tl.float32)
        direction, fresh = sign + blend * 0.0, (state[0] * c[2] + grad * c[3],)
    elif RULE == "adagrad":
        total = state[0] + grad * grad
        direction, fresh = _over_root(grad, total, c[0]), (total,)
    elif RULE == "adam" or (RULE == "amsgrad" or RULE == "ademamix"):
        direction, fresh = _adam(RULE, c, grad, state)
    else:
        direction, fresh = _rmsprop(RULE, c, grad, state)
    return direction, fresh
