"""Writing a GPT as a folder that `transformers` loads as GPT-2."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tokenizers

from tinygpt.checkpoints.checkpoint import Arrays, Checkpoint
from tinygpt.data.tokenizing.tokenizers import (
    END_OF_TEXT,
    ByteTokenizer,
    CharacterTokenizer,
    LibraryTokenizer,
    Tokenizer,
)
from tinygpt.inference.gpt2_import import ACTIVATIONS, tensor_names
from tinygpt.models.registry import model_spec
from tinygpt.settings.model import ModelSettings
from tinygpt.system.errors import InputError
from tinygpt.system.paths import write_whole

_UNTRAINED_MARGIN = 40
"""In nats. Even two million ids that far below the mean logit have a probability under 1e-11 together."""


def check_folder(folder: Path) -> None:
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} already exists and is not an empty folder. Give a new --output, or remove it.")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def export_gpt2(checkpoint: Checkpoint, folder: Path) -> list[str]:
    """Write into a new or empty folder, and give the names of the files."""
    model = checkpoint.settings.model
    if found := model_spec(model).gpt2_obstacles(model):
        raise InputError(f"cannot export this model, because GPT-2 has no place for {' or '.join(found)}")
    if checkpoint.tokenizer.kind == "ids":
        raise InputError("the model was trained on token ids. Give the tokenizer that made them with --tokenizer.")
    check_folder(folder)
    library = _library_tokenizer(checkpoint.tokenizer)
    tensors = _tensors(checkpoint, vocabulary=max(library.get_vocab().values()) + 1)
    end = library.token_to_id(END_OF_TEXT)
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": checkpoint.settings.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **({} if end is None else {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}),
    }
    # Also kept inside the weights' file, which can then be read back on its own.
    companions = {"tokenizer.json": library.to_str(), "config.json": _json(_config(checkpoint, tensors, end))}
    files = {
        "model.safetensors": safetensors.numpy.save(tensors, {"format": "pt", **companions}),
        "tokenizer_config.json": _json(tokenizer_config).encode(),
        **{name: text.encode() for name, text in companions.items()},
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}. Give another --output.") from None
    try:
        for name, content in files.items():
            write_whole(folder / name, content)
    except BaseException:
        for name in files:
            (folder / name).unlink(missing_ok=True)
        raise
    return sorted(files)


def _tensors(checkpoint: Checkpoint, vocabulary: int) -> Arrays:
    """The weights under GPT-2's names. A part that the model lacks becomes an identity map or a zero bias."""
    model, weights = checkpoint.settings.model, dict(checkpoint.weights)
    dtype, names = weights["token"].dtype, tensor_names(model.layers)
    _fold_mup(weights, model)
    for key in names:
        if key.endswith("expand.weight"):
            weights.setdefault(key, np.eye(model.width))
        elif key.endswith(".bias"):
            weights.setdefault(key, np.zeros(len(weights[key.removesuffix("bias") + "weight"])))
    if vocabulary > len(weights["token"]):
        _add_untrained_ids(weights, vocabulary)
    if "head_bias" in weights:
        _fold_head_bias(weights)
    return {
        (names[key] if key == "head" else f"transformer.{names[key]}"): np.ascontiguousarray(
            tensor.T if key.startswith("blocks.") else tensor, dtype
        )
        for key, tensor in weights.items()
    }


def _fold_mup(weights: Arrays, model: ModelSettings) -> None:
    """Move muP's divisors into the queries and the last norm, which leaves a tied head tied."""
    query_factors = np.repeat([math.sqrt(model.head_width) / model.score_divisor, 1, 1], model.width)
    for key, tensor in weights.items():
        if ".qkv." in key:
            weights[key] = (tensor.T * query_factors).T.astype(tensor.dtype)
        elif key.startswith("norm_final."):
            weights[key] = tensor / model.widening


def _add_untrained_ids(weights: Arrays, vocabulary: int) -> None:
    """Add rows for a tokenizer's ids beyond the greatest one that a corpus of token ids had.

    Each reads as the mean token. Its logit is far below the mean logit, so the other ids keep their probabilities.
    """
    trained = len(weights["token"])
    weights.setdefault("head_bias", np.zeros(trained))
    for key in weights.keys() & {"token", "head", "head_bias"}:
        table = weights[key].astype(np.float64)
        weights[key] = np.concatenate([table, table.mean(axis=0, keepdims=True).repeat(vocabulary - trained, axis=0)])
    weights["head_bias"][trained:] -= _UNTRAINED_MARGIN


def _fold_head_bias(weights: Arrays) -> None:
    """Move the head's bias, which GPT-2 lacks, into a head of its own.

    A normalised vector z sums to 0, so adding a constant to a row w of the head leaves z · w as it is. With the last
    norm giving z + 1, a logit is z · w + sum(w), and that constant can make sum(w) any bias.
    """
    head = weights.get("head", weights["token"]).astype(np.float64)
    bias = weights.pop("head_bias") + head @ weights["norm_final.bias"]
    head *= weights["norm_final.weight"]
    width = head.shape[1]
    weights["head"] = head + ((bias - head.sum(axis=1)) / width)[:, None]
    weights["norm_final.weight"], weights["norm_final.bias"] = np.ones(width), np.ones(width)


def _config(checkpoint: Checkpoint, tensors: Arrays, end: int | None) -> dict[str, Any]:
    model = checkpoint.settings.model
    residual_dropout = model.dropout if model.dropout_on == "all" else 0.0
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "dtype": tensors["transformer.wte.weight"].dtype.name,
        "vocab_size": len(tensors["transformer.wte.weight"]),
        "n_positions": checkpoint.settings.context,
        "n_embd": model.width,
        "n_layer": model.layers,
        "n_head": model.heads,
        "n_inner": len(tensors["transformer.h.0.mlp.c_fc.bias"]),
        "activation_function": ACTIVATIONS[model.activation] if model.feedforward == "mlp" else "linear",
        "layer_norm_epsilon": model.norm_epsilon,
        "tie_word_embeddings": "lm_head.weight" not in tensors,
        "attn_pdrop": model.dropout,
        "embd_pdrop": residual_dropout,
        "resid_pdrop": residual_dropout,
        "bos_token_id": end,
        "eos_token_id": end,
    }


def _library_tokenizer(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """The tokenizer in the `tokenizers` library's form: bytes and characters become BPE with no merges."""
    if isinstance(tokenizer, LibraryTokenizer):
        library = tokenizers.Tokenizer.from_str(tokenizer.library.to_str())
        library.post_processor = None  # Training adds no special tokens around a text.
        return library
    assert isinstance(tokenizer, ByteTokenizer | CharacterTokenizer)
    symbols = [_byte_symbol(symbol) if isinstance(symbol, int) else symbol for symbol in tokenizer.symbols]
    # With an unknown token that it lacks, the library refuses a character outside the vocabulary. Else it drops it.
    ids = {symbol: i for i, symbol in enumerate(symbols)}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="<unk>"))
    if isinstance(tokenizer, ByteTokenizer):
        library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        library.decoder = tokenizers.decoders.ByteLevel()
    else:
        library.decoder = tokenizers.decoders.Fuse()
    return library


def _byte_symbol(byte: int) -> str:
    """The character that stands for a byte in GPT-2's alphabet: itself if it is visible, else the next from U+0100."""
    invisible = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return chr(0x100 + invisible.index(byte) if byte in invisible else byte)


def _json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"
