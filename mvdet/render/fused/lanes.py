"""A numba type that holds 16 numbers in SIMD registers, with numpy's operators and a few of its functions.

numba vectorises only plain loops, not look-ups in tables. Spelt out like this, LLVM maps them to whatever vector
instructions the CPU has. Scalars broadcast. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

WIDTH = 16
TILE = 4
"""The lanes cover a square of this many pixels a side, row by row."""

Vector = Any
"""16 values, or one that broadcasts."""
Triple = tuple[Vector, Vector, Vector]

# The kernels allocate nothing, so counting references to arrays would be pure cost.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
inlined = register_jitable(forceinline=True, **OPTIONS)

_INT = ir.IntType(32)
_ELEMENTS = {types.float32: ir.FloatType(), types.int32: _INT, types.boolean: ir.IntType(1)}


class Lanes(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(_ELEMENTS[lanes.dtype], WIDTH))


FLOATS, INTS, FLAGS = Lanes(types.float32), Lanes(types.int32), Lanes(types.boolean)


def _common(*kinds: Any) -> Lanes:
    dtypes = [getattr(kind, "dtype", kind) for kind in kinds]
    if any(isinstance(dtype, types.Float) for dtype in dtypes):
        return FLOATS
    return INTS if any(isinstance(dtype, types.Integer) for dtype in dtypes) else FLAGS


def _shuffle(builder: Any, first: Any, second: Any, order: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(order)), list(order)))


def _convert(context: Any, builder: Any, value: Any, kind: Any, to: Lanes) -> Any:
    vector = context.get_value_type(to)
    if isinstance(kind, Lanes):
        return value if kind == to else builder.sitofp(value, vector)
    first = builder.insert_element(vector(ir.Undefined), context.cast(builder, value, kind, to.dtype), _INT(0))
    return _shuffle(builder, first, first, [0] * WIDTH)


def _call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _define(function: Callable, emit: Callable, returns: Lanes | None = None) -> None:
    """Teach numba `function(a, b)` for lanes, as `emit(builder, a, b, floating)`."""

    @type_callable(function)
    def infer(_: Any) -> Callable:
        return lambda a, b: (returns or _common(a, b)) if Lanes in (type(a), type(b)) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _common(*signature.args)
        a, b = (_convert(context, builder, *pair, kind) for pair in zip(values, signature.args, strict=True))
        return emit(builder, a, b, kind == FLOATS)

    for kinds in [(Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)]:
        lower_builtin(function, *kinds)(lower)


def _arithmetic(name: str) -> Callable:
    return lambda builder, a, b, floating: (
        getattr(builder, "f" + name)(a, b, flags=["contract"]) if floating else getattr(builder, name)(a, b)
    )


def _comparison(symbol: str) -> Callable:
    return lambda builder, a, b, floating: (builder.fcmp_ordered if floating else builder.icmp_signed)(symbol, a, b)


def _choice(symbol: str) -> Callable:
    return lambda builder, a, b, floating: builder.select(_comparison(symbol)(builder, a, b, floating), a, b)


def maximum(a: Vector, b: Vector) -> Vector:
    """The larger in each lane; `b` where `a` is NaN."""


def minimum(a: Vector, b: Vector) -> Vector:
    """The smaller in each lane; `b` where `a` is NaN."""


_define(maximum, _choice(">"))
_define(minimum, _choice("<"))
_define(operator.and_, lambda builder, a, b, _: builder.and_(a, b))
_define(operator.or_, lambda builder, a, b, _: builder.or_(a, b))
_define(operator.rshift, lambda builder, a, b, _: builder.ashr(a, b))
_define(operator.truediv, _arithmetic("div"))
for _name in ("add", "sub", "mul"):
    _define(getattr(operator, _name), _arithmetic(_name))
    _define(getattr(operator, "i" + _name), _arithmetic(_name))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define(getattr(operator, _name), _comparison(_symbol), FLAGS)


def _unary(returns: Any, emit: Callable) -> Any:
    def unary(_: Any, value: Any) -> Any:
        return returns(value), lambda context, builder, _, values: emit(
            builder, values[0], context.get_value_type(returns)
        )

    return intrinsic(unary)


def _maths(name: str) -> Any:
    return _unary(FLOATS, lambda builder, value, kind: _call(builder, f"llvm.{name}.v16f32", kind, value))


sqrt, floor, absolute = _maths("sqrt"), _maths("floor"), _maths("fabs")
to_int = _unary(INTS, lambda builder, value, kind: builder.fptosi(value, kind))
float_bits = _unary(INTS, lambda builder, value, kind: builder.bitcast(value, kind))
bitmask = _unary(types.uint16, lambda builder, value, kind: builder.bitcast(value, kind))
"""Flags as the bits of one number, which is true if any is set."""


@intrinsic
def lane_numbers(_: Any) -> Any:
    """0 to 15."""
    return INTS(), lambda *_: ir.Constant(ir.VectorType(_INT, WIDTH), list(range(WIDTH)))


@intrinsic
def spread(_: Any, value: Any) -> Any:
    """A scalar in every lane."""
    kind = _common(value)
    return kind(value), lambda context, builder, _, values: _convert(context, builder, values[0], value, kind)


@intrinsic
def where(_: Any, flags: Any, yes: Any, no: Any) -> Any:
    kind = _common(yes, no)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        choices = _convert(context, builder, values[1], yes, kind), _convert(context, builder, values[2], no, kind)
        return builder.select(values[0], *choices)

    return kind(flags, yes, no), emit


@inlined
def fill(row: Any, value: int) -> None:
    """numba's own slice assignment does not become a memset."""
    for place in range(len(row)):
        row[place] = value


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any, count: int) -> Any:
    """A pointer to `count` elements from `offset` on, in a contiguous array taken as flat."""
    start = builder.gep(context.make_array(kind)(context, builder, array).data, [offset])
    return builder.bitcast(start, ir.VectorType(context.get_data_type(kind.dtype), count).as_pointer())


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    """One row of an array (rows, 16)."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        offset = builder.mul(values[1], values[1].type(WIDTH))
        return builder.load(_address(context, builder, array, values[0], offset, WIDTH), align=4)

    return Lanes(array.dtype)(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, row: Any, value: Any) -> Any:
    """Set one row of an array (rows, 16)."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = _address(context, builder, array, values[0], builder.mul(values[1], values[1].type(WIDTH)), WIDTH)
        builder.store(_convert(context, builder, values[2], value, Lanes(array.dtype)), address, align=4)

    return types.void(array, types.intp, value), emit


@intrinsic
def store_tile(_: Any, array: Any, start: Any, stride: Any, value: Any, flags: Any) -> Any:
    """Write the flagged lanes as a square of pixels, from flat position `start`, with rows `stride` apart."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        data, offset, step, lanes, chosen = values
        element = context.get_data_type(array.dtype)
        if element != lanes.type.element:
            resize = builder.zext if value == FLAGS else builder.sext if element.width > 32 else builder.trunc
            lanes = resize(lanes, ir.VectorType(element, WIDTH))
        name = f"llvm.masked.store.v{TILE}{element.intrinsic_name}.p0"
        for first in range(0, WIDTH, TILE):
            row, mask = (_shuffle(builder, both, both, range(first, first + TILE)) for both in (lanes, chosen))
            _call(
                builder, name, ir.VoidType(), row, _address(context, builder, array, data, offset, TILE), _INT(1), mask
            )
            offset = builder.add(offset, step)

    return types.void(array, types.intp, types.intp, value, flags), emit


def _gather(context: Any, builder: Any, kind: Any, table: Any, rows: Any, count: int) -> list:
    pieces = [_load_row(context, builder, kind, table, rows, lane, count) for lane in range(WIDTH)]
    # Loading whole rows and transposing them is several times faster than the CPU's gather instruction.
    while len(pieces) > count:
        pieces = _pairwise(builder, pieces, range(2 * pieces[0].type.count))
    for _ in range(count.bit_length() - 1):
        pieces = [half for odd in (0, 1) for half in _pairwise(builder, pieces, range(odd, 2 * WIDTH, 2))]
    return pieces


def _gather_alike(context: Any, builder: Any, kind: Any, table: Any, rows: Any, count: int) -> list:
    differ = builder.icmp_signed("!=", rows, _shuffle(builder, rows, rows, [0] * WIDTH))
    with builder.if_else(cgutils.is_not_null(builder, builder.bitcast(differ, ir.IntType(WIDTH)))) as (many, one):
        with many:
            gathered, after_many = _gather(context, builder, kind, table, rows, count), builder.block
        with one:
            row, after_one = _load_row(context, builder, kind, table, rows, 0, count), builder.block
            repeated = [_shuffle(builder, row, row, [column] * WIDTH) for column in range(count)]
    columns = [builder.phi(column.type) for column in gathered]
    for column, from_many, from_one in zip(columns, gathered, repeated, strict=True):
        column.add_incoming(from_many, after_many)
        column.add_incoming(from_one, after_one)
    return columns


def _load_row(context: Any, builder: Any, kind: Any, table: Any, rows: Any, lane: int, count: int) -> Any:
    row = builder.zext(builder.extract_element(rows, _INT(lane)), cgutils.intp_t)
    return builder.load(_address(context, builder, kind, table, builder.mul(row, row.type(count)), count), align=4)


def _table_reader(read: Callable) -> Any:
    def reader(_: Any, table: Any, rows: Any, columns: Any) -> Any:
        returns = types.UniTuple(Lanes(table.dtype), columns.literal_value)
        return returns(table, rows, columns), lambda context, builder, _, values: context.make_tuple(
            builder, returns, read(context, builder, table, values[0], values[1], returns.count)
        )

    return intrinsic(prefer_literal=True)(reader)


gather = _table_reader(_gather)
"""(table, rows, columns): each lane's row of a table that is a constant power of two wide, as a tuple of columns."""
gather_alike = _table_reader(_gather_alike)
"""The same, and quicker where the lanes often all want one row."""


def _pairwise(builder: Any, pieces: list, order: range) -> list:
    return [_shuffle(builder, first, second, order) for first, second in zip(pieces[::2], pieces[1::2], strict=True)]
