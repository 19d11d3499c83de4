"""The tables of tokens, pairs and positions, and the share of the previous token, forward and backward."""

from tinygpt.engines.fused.float32.layout import LANES
from tinygpt.engines.fused.float32.matrices import Matrix, transpose, vector_at
from tinygpt.engines.fused.float32.threads import begin_turn, end_turn
from tinygpt.engines.fused.primitives import Reference, compiled, inlined
from tinygpt.settings.model import PAIR_FACTORS

_OF_TOKEN, _OF_PREVIOUS = PAIR_FACTORS


@inlined
def _rows(worker: Reference, t: int, position: int, pairs: Matrix) -> tuple[int, int, int]:
    """A token, the one before it, and their pair's row."""
    token, previous = worker.inputs[t], worker.inputs[t - 1] if position else 0
    return token, previous, (_OF_TOKEN * token ^ _OF_PREVIOUS * previous) % pairs.rows if pairs.rows else 0


@compiled
def embed(model: Reference, worker: Reference) -> None:
    """From `worker.inputs` to the residual stream."""
    tokens, positions, rows = model.token.value, model.position.value, worker.by_token
    shares, pairs, position = model.previous.value, model.pairs.value, 0
    for t in range(rows.rows):
        token, previous, pair = _rows(worker, t, position, pairs)
        for i in range(0, rows.columns, LANES):
            row = vector_at(tokens, token, i)
            if shares.rows and position:
                row = row + vector_at(shares, 0, i) * vector_at(tokens, previous, i)
            if pairs.rows:
                row = row + vector_at(pairs, pair, i)
            rows[t, i] = row + vector_at(positions, position, i) if positions.rows else row
        position = position + 1 if position + 1 < model.context else 0
    transpose(worker.residual, rows)


@compiled
def embed_backward(model: Reference, worker: Reference) -> None:
    d_tokens, d_positions, d_rows = model.token.gradient, model.position.gradient, worker.by_token
    d_shares, d_pairs, position = model.previous.gradient, model.pairs.gradient, 0
    tokens, shares = model.token.value, model.previous.value
    transpose(d_rows, worker.residual)
    begin_turn(model, worker)
    for t in range(worker.used):
        token, previous, pair = _rows(worker, t, position, d_pairs)
        for i in range(0, d_rows.columns, LANES):
            d_row = vector_at(d_rows, t, i)
            d_tokens[token, i] = vector_at(d_tokens, token, i) + d_row
            if shares.rows and position:
                d_tokens[previous, i] = vector_at(d_tokens, previous, i) + vector_at(shares, 0, i) * d_row
                d_shares[0, i] = vector_at(d_shares, 0, i) + vector_at(tokens, previous, i) * d_row
            if d_pairs.rows:
                d_pairs[pair, i] = vector_at(d_pairs, pair, i) + d_row
            if d_positions.rows:
                d_positions[position, i] = vector_at(d_positions, position, i) + d_row
        position = position + 1 if position + 1 < model.context else 0
    end_turn(model, worker)
