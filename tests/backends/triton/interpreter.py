"""What Triton's interpreter lacks, or does too slowly, to stand in for a GPU."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

from bitlean.backends.triton.update_rules import maximum

# It holds these as unsigned integers, and computes on those.
NARROW = {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}


def widened(handle):
    narrow = NARROW.get(handle.dtype.scalar)
    return (
        TensorHandle(handle.data.view(narrow).astype(np.float32), tl.float32) if narrow else handle
    )


def cast(builder, source, target, rounding_mode=None):
    held, values = interpreter._get_np_dtype(target), widened(source).data
    if narrow := NARROW.get(target.scalar):
        return TensorHandle(values.astype(np.float32).astype(narrow).view(held), target.scalar)
    return TensorHandle(values.astype(held), target.scalar)


def multiply(builder, left, right):
    product = widened(left).data * widened(right).data
    return cast(builder, TensorHandle(product, widened(left).dtype), left.dtype)


def permute_bytes(builder, code, constraints, values, *_):
    assert code.startswith("prmt.b32 ")
    low, high, picks = (value.data.astype(np.int64) & 0xFFFFFFFF for value in values)
    assert not (picks & 0x8888).any()  # which would ask for a byte's sign
    both = high << 32 | low
    picked = sum((both >> 8 * (picks >> 4 * byte & 7) & 255) << 8 * byte for byte in range(4))
    return SimpleNamespace(get_result=lambda _: TensorHandle(picked.astype(np.int32), tl.int32))


def adjust(monkeypatch):
    dot, reduce = InterpreterBuilder.create_dot, ReduceOps.apply_impl
    patch, patch_tensor = interpreter._patch_lang, interpreter._patch_lang_tensor
    launch, patched = interpreter.GridExecutor.__call__, set()

    def wide_dot(builder, left, right, *rest):
        return dot(builder, widened(left), widened(right), *rest)

    def quick_reduce(self, input):
        return self.min_max(input[0], np.max) if self.combine_fn is maximum else reduce(self, input)

    def patch_once(function):
        """It spends most of its time patching the language again, at each call within a kernel."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def fresh_launch(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def patch_index(tensor, scope):
        """Triton 3.6 makes an index in a way that NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(InterpreterBuilder, "create_fp_to_fp", cast)
    monkeypatch.setattr(InterpreterBuilder, "create_fmul", multiply)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", wide_dot)
    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", permute_bytes)
    monkeypatch.setattr(ReduceOps, "apply_impl", quick_reduce)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)
