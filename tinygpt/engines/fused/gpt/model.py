"""The GPT on one group of windows, forward and backward. It computes what `models/gpt/module.py` does.

`model` holds the weights and settings, and `worker` one thread's buffers: see layout.py. The forward pass updates the
residual stream in place and keeps what the backward pass needs on a tape. `d_x` is the gradient of the loss by `x`.
"""

from tinygpt.engines.fused.float32.dropout import drop, subkey
from tinygpt.engines.fused.float32.matrices import Matrix, rows_of
from tinygpt.engines.fused.gpt.attention import attend, attend_backward
from tinygpt.engines.fused.gpt.audit import probe
from tinygpt.engines.fused.gpt.convolution import branch_input, convolve, convolve_backward
from tinygpt.engines.fused.gpt.embedding import embed, embed_backward
from tinygpt.engines.fused.gpt.feedforward import expand, expand_backward
from tinygpt.engines.fused.gpt.head import head_backward, scaled_for_head
from tinygpt.engines.fused.gpt.layout import LINEAR
from tinygpt.engines.fused.gpt.linear import read_stream, read_stream_backward, write_stream, write_stream_backward
from tinygpt.engines.fused.gpt.norm import norm, norm_backward
from tinygpt.engines.fused.primitives import Reference, compiled

# The places in a block where dropout applies, each with a random stream of its own.
_WEIGHTS, _ATTENTION_BRANCH, _FEEDFORWARD_BRANCH = range(3)


@compiled
def _add_branch(model: Reference, worker: Reference, layer: Reference, x: Matrix, dropout_key: int) -> None:
    """residual += dropout(layer(x))."""
    if worker.training and model.residual_dropout:
        write_stream(layer, x, worker.branch, False)
        drop(worker.residual, worker.branch, dropout_key, model.residual_dropout, True)
    else:
        write_stream(layer, x, worker.residual, True)
    probe(model, worker, worker.residual)


@compiled
def _add_branch_backward(
    model: Reference, worker: Reference, layer: Reference, x: Matrix, dropout_key: int, d_x: Matrix
) -> None:
    d_branch = worker.residual
    if model.residual_dropout:
        d_branch = worker.branch
        drop(d_branch, worker.residual, dropout_key, model.residual_dropout, False)
    write_stream_backward(model, worker, layer, x, d_branch, d_x)


@compiled
def _block(model: Reference, worker: Reference, layer: Reference, tape: Reference, key: int) -> None:
    normed = convolve(model, worker, layer.convolution1, tape.norm1, norm(model, worker, layer.norm1, tape.norm1))
    read_stream(layer.qkv, normed, tape.qkv)
    attend(model, worker, tape, subkey(key, _WEIGHTS))
    probe(model, worker, tape.attended)
    _add_branch(model, worker, layer.attention, tape.attended, subkey(key, _ATTENTION_BRANCH))

    hidden = convolve(model, worker, layer.convolution2, tape.norm2, norm(model, worker, layer.norm2, tape.norm2))
    if model.feedforward != LINEAR:
        expand(model, worker, layer, tape, hidden)
        hidden = tape.hidden
    _add_branch(model, worker, layer.contract, hidden, subkey(key, _FEEDFORWARD_BRANCH))


@compiled
def _block_backward(model: Reference, worker: Reference, layer: Reference, tape: Reference, key: int) -> None:
    d_normed, branch_key = worker.d_narrow, subkey(key, _FEEDFORWARD_BRANCH)
    if model.feedforward == LINEAR:
        normed = branch_input(worker, layer.norm2, tape.norm2)
        _add_branch_backward(model, worker, layer.contract, normed, branch_key, d_normed)
    else:
        d_hidden = rows_of(worker.d_wide, 0, tape.hidden.rows)
        _add_branch_backward(model, worker, layer.contract, tape.hidden, branch_key, d_hidden)
        expand_backward(model, worker, layer, tape, branch_input(worker, layer.norm2, tape.norm2), d_hidden, d_normed)
    convolve_backward(model, worker, layer.convolution2, layer.norm2, tape.norm2, d_normed)
    norm_backward(model, worker, layer.norm2, tape.norm2, d_normed, True)

    d_attended, d_qkv = worker.d_narrow, rows_of(worker.d_wide, 0, tape.qkv.rows)
    _add_branch_backward(model, worker, layer.attention, tape.attended, subkey(key, _ATTENTION_BRANCH), d_attended)
    attend_backward(model, worker, tape, subkey(key, _WEIGHTS), d_attended, d_qkv)
    read_stream_backward(
        model, worker, layer.qkv, branch_input(worker, layer.norm1, tape.norm1), d_qkv, d_normed, False
    )
    convolve_backward(model, worker, layer.convolution1, layer.norm1, tape.norm1, d_normed)
    norm_backward(model, worker, layer.norm1, tape.norm1, d_normed, True)


@compiled
def _drop_embedding(model: Reference, worker: Reference) -> None:
    if worker.training and model.residual_dropout:
        key = subkey(worker.dropout_key, model.layer_count)
        drop(worker.residual, worker.residual, key, model.residual_dropout, False)


@compiled
def forward(model: Reference, worker: Reference) -> Matrix:
    """From `worker.inputs` to `worker.logits`. Returns the head's input."""
    embed(model, worker)
    _drop_embedding(model, worker)
    probe(model, worker, worker.residual)
    for index in range(model.layer_count):
        # With no backward pass to come, all layers use one tape, which then stays in the cache.
        tape = worker.tape[index if worker.training else 0]
        _block(model, worker, model.layers[index], tape, subkey(worker.dropout_key, index))
    normed = scaled_for_head(model, worker.normed, norm(model, worker, model.norm_final, worker.norm_final))
    read_stream(model.head, normed, worker.logits)
    probe(model, worker, worker.logits)
    return normed


@compiled
def backward(model: Reference, worker: Reference, normed: Matrix, d_loss: float) -> None:
    """After `forward` and `cross_entropy`, add the gradient of each token's loss, times `d_loss`, to the weights'."""
    head_backward(model, worker, normed, d_loss, worker.d_narrow)
    d_normed = scaled_for_head(model, worker.d_narrow, worker.d_narrow)
    norm_backward(model, worker, model.norm_final, worker.norm_final, d_normed, False)
    for index in range(model.layer_count - 1, -1, -1):
        _block_backward(model, worker, model.layers[index], worker.tape[index], subkey(worker.dropout_key, index))
    _drop_embedding(model, worker)
    embed_backward(model, worker)
