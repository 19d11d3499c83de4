"""The token and position tables, forward and backward."""

from tinygpt.engines.fused.float32.layout import LANES
from tinygpt.engines.fused.float32.matrices import transpose, vector_at
from tinygpt.engines.fused.float32.threads import begin_turn, end_turn
from tinygpt.engines.fused.primitives import Reference, compiled


@compiled
def embed(model: Reference, worker: Reference) -> None:
    """From `worker.inputs` to the residual stream."""
    tokens, positions, rows = model.token.value, model.position.value, worker.by_token
    position = 0
    for t in range(rows.rows):
        token = worker.inputs[t]
        for i in range(0, rows.columns, LANES):
            row = vector_at(tokens, token, i)
            rows[t, i] = row + vector_at(positions, position, i) if positions.rows else row
        position = position + 1 if position + 1 < model.context else 0
    transpose(worker.residual, rows)


@compiled
def embed_backward(model: Reference, worker: Reference) -> None:
    d_tokens, d_positions, d_rows = model.token.gradient, model.position.gradient, worker.by_token
    transpose(d_rows, worker.residual)
    begin_turn(model, worker)
    position = 0
    for t in range(worker.used):
        token = worker.inputs[t]
        for i in range(0, d_rows.columns, LANES):
            d_row = vector_at(d_rows, t, i)
            d_tokens[token, i] = vector_at(d_tokens, token, i) + d_row
            if d_positions.rows:
                d_positions[position, i] = vector_at(d_positions, position, i) + d_row
        position = position + 1 if position + 1 < model.context else 0
    end_turn(model, worker)
