"""Vectors of 16 floats as a Numba type. Numba vectorises a plain loop well only at a fixed length.

Each intrinsic returns its signature, and a function that writes its LLVM code. None of them checks bounds.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core.datamodel import models
from numba.extending import intrinsic, register_model

LANES, BITS = 16, 64

_FLOATS, _INTS = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), ir.IntType(32)))


class _Vector(numba.types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_VECTOR = _Vector("Vector")
_Typed = tuple[Any, Callable[..., Any]]


def _pointer(context: Any, code: Any, signature: Any, values: Any) -> Any:
    first = code.gep(context.make_array(signature.args[0])(context, code, values[0]).data, [values[1]])
    return code.bitcast(first, ir.VectorType(context.get_data_type(signature.args[0].dtype), LANES).as_pointer())


@intrinsic
def load(_: Any, array: Any, at: Any) -> _Typed:
    """From float32, from uint8, or from int16, which stands for bf16: the upper half of a float32."""

    def write(context: Any, code: Any, *call: Any) -> Any:
        raw = code.load(_pointer(context, code, *call), align=1)
        if array.dtype == numba.int16:
            return code.bitcast(code.shl(code.zext(raw, _INTS), _INTS(16)), _FLOATS)
        return code.sitofp(code.zext(raw, _INTS), _FLOATS) if array.dtype == numba.uint8 else raw

    return _VECTOR(array, numba.intp), write


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> _Typed:
    """To float32, to bf16 (rounded), or to uint8."""

    def write(context: Any, code: Any, signature: Any, values: Any) -> None:
        pointer, value = _pointer(context, code, signature, values), values[2]
        stored = ir.VectorType(context.get_data_type(array.dtype), LANES)
        if array.dtype == numba.int16:
            value = code.trunc(code.lshr(code.add(code.bitcast(value, _INTS), _INTS(0x7FFF)), _INTS(16)), stored)
        elif array.dtype == numba.uint8:
            value = code.trunc(code.fptosi(value, _INTS), stored)
        code.store(value, pointer, align=1)

    return numba.void(array, numba.intp, vector), write


@intrinsic
def fill(_: Any, number: Any) -> _Typed:
    def write(_context: Any, code: Any, _signature: Any, values: Any) -> Any:
        first = code.insert_element(_FLOATS(None), values[0], ir.IntType(32)(0))
        return code.shuffle_vector(first, first, _INTS(None))

    return _VECTOR(numba.float32), write


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> _Typed:
    def write(_context: Any, code: Any, _signature: Any, values: Any) -> Any:
        return code.fadd(code.fmul(*values[:2], flags=["contract"]), values[2], flags=["contract"])

    return _VECTOR(a, b, c), write


@intrinsic
def if_wins(_: Any, challenger: Any, best: Any, then: Any, otherwise: Any) -> _Typed:
    """As in torch, the first of equal values stays the winner, and NaN beats all."""

    def write(_context: Any, code: Any, _signature: Any, values: Any) -> Any:
        is_nan = code.fcmp_unordered("uno", values[0], values[0])
        return code.select(code.or_(code.fcmp_ordered(">", *values[:2]), is_nan), *values[2:])

    return _VECTOR(challenger, best, then, otherwise), write


@intrinsic(prefer_literal=True)
def unequal_bits(_: Any, array: Any, at: Any, byte: Any) -> _Typed:
    """A bit for each of 64 bytes, set where it is not this `byte`."""

    def write(context: Any, code: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(ir.IntType(8), BITS)
        found = code.load(code.bitcast(_pointer(context, code, signature, values), kind.as_pointer()), align=1)
        return code.bitcast(code.icmp_unsigned("!=", found, kind(byte.literal_value)), ir.IntType(BITS))

    return numba.uint64(array, numba.intp, byte), write
