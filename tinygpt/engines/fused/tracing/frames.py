"""Frames: which axes of an operation's tensors run along the kernel's columns, and getting each operand into them.

Where activations take part, those are the axes of the windows and of time, wherever they have been moved or merged.
An operand that already lies that way is used in place. Any other, such as a shifted activation or a table of
positions, is first gathered into rows that do. Any choice of axes gives the right result, and a good one saves work.
"""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tinygpt.engines.fused.float32.grouping import round_up
from tinygpt.engines.fused.program.graph import (
    ACTIVATION,
    NARROW,
    Addresses,
    Kind,
    Operand,
    Untraceable,
    Value,
    numbers_of,
    offsets_of,
)
from tinygpt.engines.fused.program.layout import Op
from tinygpt.engines.fused.tracing.symbols import UNDEFINED, Shape, Symbol, compressed, joined, varies

MIXES_WINDOWS = "combines or picks among the windows of a batch, other than by a sum or a mean over all"
PAST_THE_END = "has more positions along time than there are tokens"


class Rows(NamedTuple):
    """An operand that still has its tensor's axes, with length 1 on those that run along the columns."""

    addresses: Addresses
    columns: int

    def flat(self, shape: Shape | None = None) -> Operand:
        return Operand(
            (self.addresses if shape is None else np.broadcast_to(self.addresses, shape)).ravel(), self.columns
        )


class Aligned(NamedTuple):
    """An operation's operands in one shape, where windows and time have axes of their own."""

    symbols: list[Symbol]
    origins: list[int]
    """For each axis, the one that it was split from."""
    shape: Shape
    """As it was before."""
    window_axis: int | None

    def parts_of(self, axes: Sequence[int]) -> set[int]:
        return {axis for axis, origin in enumerate(self.origins) if origin in axes}


def align(symbols: Sequence[Symbol]) -> Aligned:
    """Broadcast the operands, and split any axis into which windows or time were merged, as by `view(-1, width)`."""
    shape = np.broadcast_shapes(*(it.shape for it in symbols))
    parts, origins, context = [it.expand(shape) for it in symbols], list(range(len(shape))), symbols[0].graph.context

    def split(axis: int, middle: int, inner: int) -> int:
        """Give `middle` entries, which lie `inner` apart, an axis of their own, and return it."""
        old = parts[0].shape
        if old[axis] % (middle * inner):
            raise Untraceable(MIXES_WINDOWS)
        outer = old[axis] // (middle * inner)
        lengths = ([outer] if outer > 1 else []) + [middle] + ([inner] if inner > 1 else [])
        parts[:] = [it.reshape((*old[:axis], *lengths, *old[axis + 1 :])) for it in parts]
        origins[axis : axis + 1] = [origins[axis]] * len(lengths)
        return axis + (outer > 1)

    def first_step(numbers: Addresses) -> tuple[int, int] | None:
        """The axis and the distance from the first entry that is 0 to the first that is 1."""
        places = [np.unravel_index((numbers == it).argmax(), numbers.shape) for it in (0, 1)]
        steps = np.subtract(places[1], places[0])
        is_found = numbers[places[0]] == 0 and numbers[places[1]] == 1 and np.count_nonzero(steps) == 1
        return (int(steps.argmax()), int(steps.max())) if is_found and steps.max() > 0 else None

    activations = [index for index, it in enumerate(parts) if it.is_activation]
    if not activations:
        return Aligned(parts, origins, shape, None)
    for index in activations:
        positions = np.where(parts[index].tokens < 0, -1, parts[index].tokens % context)
        axis, inner = first_step(positions) or (0, 0)
        if inner and positions.shape[axis] > context and positions.shape[axis] % (context * inner) == 0:
            split(axis, context, inner)
    windows = parts[activations[0]].tokens // context
    if not (step := first_step(windows)) or windows.max() + 1 != parts[0].graph.traced_windows:
        raise Untraceable(MIXES_WINDOWS)
    window_axis = split(step[0], parts[0].graph.traced_windows, step[1])
    return Aligned(parts, origins, shape, window_axis)


def time_of(symbol: Symbol, window_axis: int) -> tuple[Addresses, bool]:
    """A position for each entry along the axes of time, and whether the symbol's numbers have just those."""
    positions = compressed(symbol.tokens.take([0], window_axis))
    if positions.min() >= 0 and len(np.unique(positions)) == positions.size:
        return positions, True
    # It is shifted, padded or repeated. Take the axis along which it has the most different positions.
    others = set(range(symbol.ndim))
    counts = [len(np.unique(positions.max(tuple(others - {axis})))) for axis in range(symbol.ndim)]
    return along(int(np.argmax(counts)), symbol.shape) if max(counts) > 1 else positions * 0, False


def along(axis: int, shape: Shape) -> Addresses:
    """0, 1, 2, … along one axis."""
    return np.arange(shape[axis]).reshape([-1 if it == axis else 1 for it in range(len(shape))])


def frame_of(operands: Aligned, reduced: set[int] | frozenset[int] = frozenset()) -> "Frame":
    """The frame that suits these operands best."""
    symbols, window_axis = operands.symbols, operands.window_axis
    if window_axis is not None:
        # Follow the operand with the most positions. Ties go by its rows, by being in place, and by the earlier axis.
        ranked = []
        for it in (it for it in symbols if it.is_activation):
            positions, is_exact = time_of(it, window_axis)
            ranked.append(((positions.size, it.rows.size, is_exact, -min(varies(positions), default=0)), positions))
        return Frame(symbols[0], window_axis, max(ranked, key=itemgetter(0))[1])
    # For shared values, take an axis that is not reduced, if possible the one along the largest operand's columns.
    largest = max(symbols, key=lambda it: it.rows.size * it.columns.size)
    choices = (varies(largest.columns) - reduced, {axis for it in symbols for axis in it.axes} - reduced)
    axis = next((max(axes) for axes in choices if axes), None)
    return Frame(largest, None, np.zeros([1] * largest.ndim, np.int64) if axis is None else along(axis, largest.shape))


class Frame:
    """Without a `window_axis` it is for shared values, and a position is simply a column."""

    def __init__(self, like: Symbol, window_axis: int | None, positions: Addresses) -> None:
        self.graph, self.shape, self.window_axis = like.graph, like.shape, window_axis
        graph, self.time_axes = self.graph, sorted(varies(positions))
        self.axes = {*self.time_axes, *([] if window_axis is None else [window_axis])}
        self.is_per_group = window_axis is not None
        # A convolution that pads both ends makes more positions than there are tokens, and then drops them.
        self.is_cut = self.is_per_group and positions.size > graph.context
        self.positions = positions.take(range(graph.context), self.time_axes[0]) if self.is_cut else positions
        self.columns = graph.tokens if self.is_per_group else round_up(positions.size, NARROW)
        entries = np.full(self.columns + 1, -1)
        entries[self.positions.ravel()] = np.arange(self.positions.size)
        self.entries = entries[graph.positions if self.is_per_group else slice(-1)]
        """For each column, which entry along time it holds, or −1."""
        self._own_columns = self.positions
        if window_axis is not None:
            self._own_columns = self.positions + graph.context * along(window_axis, self.shape)

    def new(self, rows: int) -> Operand:
        """A new value in this frame."""
        if self.is_per_group:
            self.graph.count_work(rows, self.positions.size)
        return self.graph.value(Kind.ACTIVATION if self.is_per_group else Kind.SHARED, rows, self.columns).whole

    def symbol(self, addresses: Addresses, shape: Shape | None = None) -> Symbol:
        """The symbol for rows in this frame."""
        shape = shape or self.shape
        if not self.is_cut:
            return Symbol(self.graph, shape, addresses, self._own_columns)
        axis, context = self.time_axes[0], self.graph.context
        kept, rest = ((*shape[:axis], length, *shape[axis + 1 :]) for length in (context, shape[axis] - context))
        nowhere = np.full([1] * len(shape), UNDEFINED)
        parts = [Symbol(self.graph, kept, addresses, self._own_columns), Symbol(self.graph, rest, nowhere, nowhere * 0)]
        return joined(parts, axis)

    def in_use(self, rows: int) -> Operand:
        """1 in the columns that hold an entry."""
        return self.graph.constant((self.entries >= 0)[None])[np.zeros(rows, int)]

    def guarded(self, x: Operand) -> Operand:
        """With 1 in the idle columns. An infinite slope there would turn their gradient of 0 into NaN."""
        if x.is_activation != self.is_per_group or self.entries.min() >= 0:
            return x
        return self.graph.add(Op.WHERE, [self.new(len(x))], self.in_use(len(x)), x, self.graph.filled(1.0, len(x)))

    def is_matrix(self, x: Operand) -> bool:
        return x.is_activation == self.is_per_group and x.columns == self.columns and self.graph.is_matrix(x)

    def copy(self, x: Operand) -> Operand:
        return self.graph.add(Op.COPY, [self.new(len(x))], x)

    def matrix(self, x: Operand) -> Operand:
        """These rows, evenly spaced."""
        return x if self.is_matrix(x) else self.copy(x)

    def place(self, symbol: Symbol) -> Rows:
        """A symbol as rows of this frame: in place, or as narrow rows if it is the same in all columns, or gathered."""
        if self.is_cut:
            symbol = symbol.take(self.time_axes[0], range(self.graph.context))
        rows, columns = symbol.rows, symbol.columns
        if rows.min() == UNDEFINED:
            raise Untraceable(PAST_THE_END)
        if not varies(rows) & self.axes and self._holds(rows) and np.array_equal(columns, self._own_columns):
            return Rows(rows, self.columns)
        if self.window_axis is not None:
            rows, columns = self._first_window(symbol, self.window_axis)
        shape = np.broadcast_shapes(rows.shape, columns.shape)
        features = tuple(1 if axis in self.axes else length for axis, length in enumerate(shape))
        is_uniform = not {*varies(rows), *varies(columns)} & self.axes and not symbol.is_activation
        if is_uniform and (spread := self._spread((rows + columns).ravel())):
            return Rows(spread.addresses.reshape(features), NARROW)
        sources = np.broadcast_to(rows + columns, np.broadcast_shapes(shape, self.positions.shape))
        sources = np.moveaxis(sources, self.time_axes, range(-len(self.time_axes), 0)).reshape(math.prod(features), -1)
        return Rows(self._gather(sources).reshape(features), self.columns)

    def _holds(self, rows: Addresses) -> bool:
        """Whether these rows are of the sort that this frame computes on."""
        if self.is_per_group:
            return bool(rows.min() >= ACTIVATION)
        values = (self.graph.values[number] for number in np.unique(numbers_of(rows)).tolist())
        return all(it.kind is Kind.SHARED and it.columns == self.columns for it in values)

    def _first_window(self, symbol: Symbol, axis: int) -> tuple[Addresses, Addresses]:
        """The symbol's arrays for the first window. All other windows must do as it does."""
        is_own = compressed(symbol.rows >= ACTIVATION)
        columns = compressed(symbol.columns - is_own * self.graph.context * along(axis, symbol.shape))
        is_foreign = is_own & ((columns < 0) | (columns >= self.graph.context))
        if axis in varies(symbol.rows) | varies(columns) or is_foreign.any():
            raise Untraceable(MIXES_WINDOWS)
        return symbol.rows, columns

    def _spread(self, sources: Addresses) -> Operand | None:
        """Narrow rows that each repeat one number, if that can be done simply."""
        if (numbers := self._constants(sources)) is not None:
            return self.graph.constant(numbers[:, None].repeat(NARROW, 1))
        if self.is_per_group:
            spread = self.graph.value(Kind.SHARED, len(sources), NARROW).whole
            return self.graph.add(Op.SPREAD, [spread], Operand(sources, 1))
        return None

    def _constants(self, sources: Addresses) -> Any:
        """The numbers at these addresses, if all are constants."""
        found, numbers = np.zeros(sources.shape, np.float32), numbers_of(sources)
        for value in self._values(numbers):
            if value.data is None:
                return None
            is_own = numbers == value.number
            found[is_own] = value.data[divmod(offsets_of(sources[is_own]), value.stride)]
        return found

    def _values(self, numbers: Addresses) -> list[Value]:
        low, high = numbers.min(), numbers.max()
        return [self.graph.values[it] for it in ([low] if low == high else np.unique(numbers))]

    def _gather(self, sources: Addresses) -> Addresses:
        """Rows whose entries come from these addresses [row, entry]. They are the sum of a piece for each source."""
        graph, numbers = self.graph, numbers_of(sources)
        values, pieces = self._values(numbers), []
        is_constant = np.isin(numbers, [it.number for it in values if it.data is not None])
        if is_constant.any():
            table = np.zeros(sources.shape, np.float32)
            table[is_constant] = self._constants(sources[is_constant])
            if len(rows := np.flatnonzero(table.any(1) | is_constant.all(1))):
                # Idle columns repeat the first entry, or a mask would leave a softmax there with nothing.
                pieces.append((rows, graph.constant(table[rows][:, self.entries.clip(0)])))
        for value in (it for it in values if it.data is None):
            rows = np.flatnonzero((numbers == value.number).any(1))
            wanted = np.where(numbers[rows] == value.number, sources[rows], -1)[:, self.entries]
            wanted[:, self.entries < 0] = -1
            if value.kind is Kind.ACTIVATION:
                wanted += np.where(wanted < 0, 0, graph.window_starts)
            pieces.append((rows, self._moved(value, wanted)))

        if len(pieces) == 1:
            return pieces[0][1].addresses
        return self._sum_of_pieces(pieces, len(sources))

    def _sum_of_pieces(self, pieces: list[tuple[Addresses, Operand]], count: int) -> Addresses:
        """Each piece has terms for some of `count` rows, and says for which."""
        graph, result = self.graph, np.zeros(count, np.int64)
        for rows, piece in pieces:
            if piece.is_activation != self.is_per_group or not self._holds(piece.addresses):
                piece = self.copy(piece)
            shared = result[rows] != 0  # with an earlier piece
            before, result[rows] = Operand(result[rows[shared]], self.columns), piece.addresses
            if shared.any():
                result[rows[shared]] = graph.add(Op.ADD, [self.new(len(before))], before, piece[shared]).addresses
        return result

    def _moved(self, value: Value, wanted: Addresses) -> Operand:
        """Rows with the numbers at these addresses [row, column] of one value, and with 0 where an address is −1."""
        graph, is_wanted = self.graph, wanted >= 0
        y = graph.like(Operand(value.addresses, self.columns), len(wanted))
        starts = np.where(is_wanted, wanted - np.arange(self.columns), -1).max(1)
        if (~is_wanted | (wanted == starts[:, None] + np.arange(self.columns))).all():  # Each is a row, maybe shifted.
            is_in_place = (offsets_of(starts) % value.stride == 0) & (is_wanted == (self.entries >= 0)).all(1)
            is_in_place &= self._holds(starts[:1].clip(value.addresses[0]))
            if len(moving := np.flatnonzero(~is_in_place)):
                masks = graph.constant(is_wanted[moving])
                starts[moving] = graph.add(Op.MASK, [y[moving]], masks, Operand(starts[moving], self.columns)).addresses
            return Operand(starts, self.columns)
        # Otherwise each number is picked by itself, at its distance from the row's lowest address.
        starts = np.where(is_wanted, wanted, wanted.max()).min(1)
        patterns = graph.constant(np.where(is_wanted, wanted - starts[:, None], -1).astype(np.int32))
        if value.kind is Kind.ACTIVATION:
            graph.count_work(len(y), 0)  # That uses no vectors.
        return graph.add(Op.PICK, [y], Operand(starts, self.columns), patterns)
