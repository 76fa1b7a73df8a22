"""A short vector of a table's columns, as one value in a compiled loop. LLVM picks the CPU's instructions.

numba vectorises only an innermost loop, and not one that writes to several rows of a table. With lanes, a
loop keeps its sums in registers, and is the same code for bf16, fp32 and float64.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

LANES = 32

intrinsic: Any = extending.intrinsic  # its annotations count the first argument, which callers do not pass
_I16, _I32, _I64 = (ir.VectorType(ir.IntType(bits), LANES) for bits in (16, 32, 64))
_BF16 = types.uint16  # NumPy has no bf16, so a table holds its bits


class _Lanes(types.Type):
    def __init__(self, stored: Any) -> None:
        self.number = types.float32 if stored == _BF16 else stored
        super().__init__(f"Lanes({self.number})")


@extending.register_model(_Lanes)
class _Model(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.number).get_value_type(), LANES))


def _repeat(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, value, ir.IntType(32)(0)), empty, _I32(None))


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any, lanes: _Lanes) -> Any:
    return value if kind == lanes else _repeat(builder, context.cast(builder, value, kind, lanes.number))


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def _to_bf16(context: Any, builder: Any, value: Any) -> Any:
    # On another CPU, LLVM would call a function that is missing.
    if "+avx512bf16" in context.codegen().magic_tuple()[2]:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(_Bfloat(), LANES)), _I16)
    bits = builder.bitcast(value, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    nearest_even = builder.add(builder.add(bits, _I32(0x7FFF)), odd)
    rounded = builder.select(builder.fcmp_ordered("ord", value, value), nearest_even, _I32(0x7FC00000))
    return builder.trunc(builder.lshr(rounded, _I32(16)), _I16)


def _locate(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any, Any]:
    """The address of (table, row, column), whether all lanes are inside the table, and which are."""
    assert (signature.args[0].ndim, signature.args[0].layout) == (2, "C"), "Lanes need a contiguous table"
    table = context.make_array(signature.args[0])(context, builder, arguments[0])
    row, column, width = arguments[1], arguments[2], builder.extract_value(table.shape, 1)
    first = builder.gep(table.data, [builder.add(builder.mul(row, width), column)])
    count = builder.select(builder.icmp_signed("<", row, row.type(0)), row, builder.sub(width, column))
    inside = builder.icmp_signed("<", _I64(list(range(LANES))), _repeat(builder, count))
    vector = ir.VectorType(context.get_data_type(signature.args[0].dtype), LANES)
    return (
        builder.bitcast(first, vector.as_pointer()),
        builder.icmp_signed(">=", count, row.type(LANES)),
        inside,
    )


def _masked(builder: Any, name: str, vector: Any, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    name = f"llvm.masked.{name}.v{LANES}{vector.element.intrinsic_name}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def load(_: Any, table: Any, row: Any, column: Any) -> Any:
    """table[row, column : column + LANES], with zeros past the last column and for a negative row."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, whole, inside = _locate(context, builder, signature, arguments)
        vector = address.type.pointee
        slot = cgutils.alloca_once(builder, vector)
        with builder.if_else(whole, likely=True) as (all_inside, some_outside):
            with all_inside:
                builder.store(builder.load(address, align=1), slot)
            with some_outside:
                operands = address, ir.IntType(32)(1), inside, vector(None)
                builder.store(_masked(builder, "load", vector, vector, *operands), slot)
        if table.dtype != _BF16:
            return builder.load(slot)
        bits = builder.shl(builder.zext(builder.load(slot), _I32), _I32(16))
        return builder.bitcast(bits, context.get_value_type(signature.return_type))

    return _Lanes(table.dtype)(table, types.int64, types.int64), generate


@intrinsic
def store(_: Any, table: Any, row: Any, column: Any, value: Any) -> Any:
    """The inverse of `load`. It drops what is past the last column, and a negative row."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, whole, inside = _locate(context, builder, signature, arguments)
        stored = _to_bf16(context, builder, arguments[3]) if table.dtype == _BF16 else arguments[3]
        with builder.if_else(whole, likely=True) as (all_inside, some_outside):
            with all_inside:
                builder.store(stored, address, align=1)
            with some_outside:
                _masked(
                    builder, "store", stored.type, ir.VoidType(), stored, address, ir.IntType(32)(1), inside
                )

    return types.void(table, types.int64, types.int64, _Lanes(table.dtype)), generate


def _arithmetic(operation: Any) -> Any:
    """An operation on two lanes, or on lanes and a number."""

    def typed(_: Any, left: Any, right: Any) -> Any:
        lanes = left if isinstance(left, _Lanes) else right

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(arguments, signature.args, strict=True)
            return operation(builder, *(_as_lanes(context, builder, *pair, lanes) for pair in pairs))

        return lanes(left, right), generate

    return intrinsic(typed)


# A multiplication and an addition may round once, as one instruction.
_add = _arithmetic(lambda builder, left, right: builder.fadd(left, right, flags=["contract"]))
_multiply = _arithmetic(lambda builder, left, right: builder.fmul(left, right, flags=["contract"]))
# As in torch's ReLU, NaN stays NaN.
at_least = _arithmetic(
    lambda builder, x, floor: builder.select(builder.fcmp_ordered("<", x, floor), floor, x)
)


def _overload(operation: Any, implementation: Any) -> None:
    @extending.overload(operation)
    def choose(left, right):  # type: ignore[no-untyped-def]
        if isinstance(left, _Lanes) or isinstance(right, _Lanes):
            return lambda left, right: implementation(left, right)
        return None


_overload(operator.add, _add)
_overload(operator.mul, _multiply)
