"""Reading safetensors weights that have GPT-2's names, with the config and the tokenizer beside them."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
from pydantic import ValidationError

from tinygpt.checkpoints.arrays import is_ours
from tinygpt.checkpoints.checkpoint import Arrays, Checkpoint
from tinygpt.data.tokenizing.tokenizers import (
    END_OF_TEXT,
    ByteTokenizer,
    LibraryTokenizer,
    Tokenizer,
    tokenizer_from_json,
)
from tinygpt.models.registry import weight_shapes
from tinygpt.settings.model import ModelSettings
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError, reason_of

ACTIVATIONS = {"gelu-tanh": "gelu_new", "gelu": "gelu", "relu": "relu", "relu-squared": "relu2"}

_PARTS = {
    "norm1": "ln_1",
    "qkv": "attn.c_attn",
    "attention": "attn.c_proj",
    "norm2": "ln_2",
    "expand": "mlp.c_fc",
    "contract": "mlp.c_proj",
}


Beside = Callable[[str], bytes | None]
"""Gives the content of a file that lies beside the weights, by its name."""

_log = logging.getLogger(__name__)
_LARGEST_HEADER = 100_000_000  # the format's own limit
_PREFIXES = re.compile(r"^(?:_orig_mod\.)?(?:transformer\.)?")
_MASKS = re.compile(r"h\.\d+\.attn\.(?:masked_)?bias")
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_ACTIVATIONS = {theirs: ours for ours, theirs in ACTIVATIONS.items()} | dict.fromkeys(
    ("gelu_pytorch_tanh", "gelu_fast", "linear"), "gelu-tanh"
)
# No tensor's shape gives the number of heads. These are the released GPT-2s and GPT2-Nano, by vocabulary and width.
_KNOWN_HEADS = {(50257, 768): 12, (50257, 1024): 16, (50257, 1280): 20, (50257, 1600): 25, (1024, 128): 4}


def tensor_names(layers: int) -> dict[str, str]:
    """A map from our tensors' names to GPT-2's, without their `transformer.` prefix.

    Its blocks' matrices are [in, out], and ours are [out, in].
    """
    modules = {f"blocks.{i}.{ours}": f"h.{i}.{theirs}" for i in range(layers) for ours, theirs in _PARTS.items()}
    modules["norm_final"] = "ln_f"
    names = {f"{ours}.{kind}": f"{theirs}.{kind}" for ours, theirs in modules.items() for kind in ("weight", "bias")}
    return {"token": "wte.weight", "position": "wpe.weight", **names, "head": "lm_head.weight"}


def has_gpt2_names(file: IO[bytes]) -> bool:
    """A user's own model may have the same names, in a checkpoint of tinygpt's."""
    header = _header(file)
    return not is_ours(header) and any(_plain(name) == "wte.weight" for name in header)


def import_gpt2(files: Iterable[bytes], beside: Beside, given: Mapping[str, Any], name: str) -> Checkpoint:
    """A checkpoint from the contents of safetensors `files`, which error messages call `name`."""
    try:
        tensors, inside = _read(files)

        def companion(file_name: str) -> bytes | None:
            return beside(file_name) or inside.get(file_name)

        config = _config(companion("config.json"))
        settings = _settings(tensors, config, given)
        tokenizer = _tokenizer(companion, given, len(tensors["wte.weight"]))
        weights = _weights(tensors, settings.model, settings.context)
        _drop_padding(weights, tokenizer.vocabulary, name)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if config.get("activation_function") == "linear":
        settings = _merge_linear_maps(settings, weights)
    data = settings.data.model_copy(update={"tokenizer": tokenizer.kind})
    return Checkpoint(settings.model_copy(update={"data": data}), tokenizer, weights)


def _header(file: IO[bytes]) -> dict[str, Any]:
    size = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(size)) if size <= _LARGEST_HEADER else None
    except (ValueError, RecursionError):
        return {}
    return header if isinstance(header, dict) else {}


def _plain(name: str) -> str:
    name = _PREFIXES.sub("", name)
    return f"{name}.weight" if name in ("wte", "wpe") else name


def _read(files: Iterable[bytes]) -> tuple[Arrays, dict[str, bytes]]:
    """The tensors in 32 or 64 bits, and the files that `tinygpt export` copies into the metadata."""
    tensors: Arrays = {}
    inside: dict[str, bytes] = {}
    for content in files:
        try:
            entries = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
        except safetensors.SafetensorError as error:
            raise InputError(f"the safetensors file is damaged or cut short ({error}). Copy it again.") from None
        inside |= {key: text.encode() for key, text in (_header(BytesIO(content)).get("__metadata__") or {}).items()}
        for name, entry in entries:
            if _MASKS.fullmatch(_plain(name)):
                continue
            if entry["dtype"] not in _FLOATS:
                raise InputError(f"{name} has type {entry['dtype']}, and only 16-, 32- and 64-bit floats are read")
            array = np.frombuffer(entry["data"], _FLOATS[entry["dtype"]]).reshape(entry["shape"])
            if entry["dtype"] == "BF16":
                array = (array.astype(np.uint32) << 16).view(np.float32)
            if not np.isfinite(array).all():
                raise InputError(f"{name} holds numbers that are not finite")
            tensors[_plain(name)] = array.astype(np.result_type(array, np.float32), copy=False)
    return tensors, inside


def _config(content: bytes | None) -> dict[str, Any]:
    try:
        config = json.loads(content or "{}")
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise InputError("config.json is not a JSON object")
    for key, usual in {
        "model_type": "gpt2",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }.items():
        if config.get(key, usual) != usual:
            raise InputError(f"config.json has {key} = {config[key]!r}, and only {usual!r} is read")
    if str(activation := config.get("activation_function", "gelu_new")) not in _ACTIVATIONS:
        raise InputError(f"config.json has the activation {activation!r}; those read are {', '.join(_ACTIVATIONS)}")
    return config


def _settings(tensors: Arrays, config: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    for name in ("wte.weight", "wpe.weight", "h.0.mlp.c_fc.weight"):
        if name not in tensors or tensors[name].ndim != 2 or not tensors[name].size:
            raise InputError(f"there is no matrix {name}, so these are not GPT-2's weights")
    vocabulary, width = tensors["wte.weight"].shape
    layers = len({name.split(".")[1] for name in tensors if name.startswith("h.")})
    for key, found in {"n_embd": width, "n_layer": layers}.items():
        if config.get(key, found) != found:
            raise InputError(f"config.json has {key} = {config[key]!r}, but the weights have {found}. Is it theirs?")
    heads = config.get("n_head", given.get("model.heads", _KNOWN_HEADS.get((vocabulary, width))))
    if heads is None:
        raise InputError(
            'the weights do not say how many heads they have. Put a config.json beside them: {"n_head": 4}'
        )
    model = {
        "width": width,
        "layers": layers,
        "heads": heads,
        "norm_epsilon": config.get("layer_norm_epsilon", 1e-5),
        "feedforward_ratio": tensors["h.0.mlp.c_fc.weight"].size / width**2,
        "activation": _ACTIVATIONS[config.get("activation_function", "gelu_new")],
        "biases": "all" if any(name.endswith(".bias") for name in tensors) else "none",
        "tied_head": "lm_head.weight" not in tensors
        or np.array_equal(tensors["lm_head.weight"], tensors["wte.weight"]),
    }
    context = len(tensors["wpe.weight"])
    try:
        return Settings.model_validate({"recipe": "gpt2", "context": context, "model": model} | _fine_tuning(context))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc']))}: {reason_of(first)}") from None


def _fine_tuning(context: int) -> dict[str, Any]:
    """What `train --from` starts with: gentle updates, and few enough windows for a released GPT-2 on a CPU."""
    return {
        "training": {"batch_size": min(32, max(1, 1024 // context))},
        "optimizer": {"learning_rate": 1e-4, "clip": 1.0},
        "evaluation": {"windows": max(1, 16384 // context)},
        "audit": {"windows": min(64, max(1, 1024 // context))},
    }


def _weights(tensors: Arrays, model: ModelSettings, context: int) -> Arrays:
    names, shapes = tensor_names(model.layers), weight_shapes(model, len(tensors["wte.weight"]), context)
    wanted = {names[key] for key in shapes}
    if missing := sorted(wanted - tensors.keys()):
        raise InputError(f"the tensor {missing[0]} is missing")
    if unknown := sorted(tensors.keys() - wanted - {"lm_head.weight"}):
        raise InputError(f"the tensor {unknown[0]} is no part of GPT-2")
    # Ports to torch.nn.Linear keep GPT-2's names with our layout.
    transposed = tensors["h.0.attn.c_attn.weight"].shape != shapes["blocks.0.qkv.weight"]
    dtype, weights = np.result_type(*{tensor.dtype for tensor in tensors.values()}), {}
    for key, shape in shapes.items():
        tensor = tensors[names[key]]
        weights[key] = np.ascontiguousarray(tensor.T if transposed and key.startswith("blocks.") else tensor, dtype)
        if weights[key].shape != shape:
            raise InputError(f"{names[key]} has the shape {list(tensor.shape)}, which does not fit the other tensors")
    return weights


def _drop_padding(weights: Arrays, vocabulary: int, name: str) -> None:
    """Drop the rows beyond the tokenizer's vocabulary, with which tables are often padded to a round size."""
    rows = len(weights["token"])
    if rows < vocabulary:
        raise InputError(f"the tokenizer has {vocabulary:,} ids, but the weights only {rows:,}. Is it theirs?")
    if rows > vocabulary:
        _log.warning("%s: the tokenizer has %d ids, so the last %d are left out", name, vocabulary, rows - vocabulary)
        weights.update({key: weights[key][:vocabulary] for key in ("token", "head") if key in weights})


def _merge_linear_maps(settings: Settings, weights: Arrays) -> Settings:
    """Multiply the two maps of a feed-forward layer that has no activation into one."""
    for block in (f"blocks.{i}" for i in range(settings.model.layers)):
        contract = weights[f"{block}.contract.weight"]
        weights[f"{block}.contract.weight"] = contract @ weights.pop(f"{block}.expand.weight")
        if (bias := weights.pop(f"{block}.expand.bias", None)) is not None:
            weights[f"{block}.contract.bias"] = weights[f"{block}.contract.bias"] + contract @ bias
    model = ModelSettings(**settings.model.model_dump(exclude={"feedforward_ratio"}) | {"feedforward": "linear"})
    return settings.model_copy(update={"model": model})


def _tokenizer(companion: Beside, given: Mapping[str, Any], vocabulary: int) -> Tokenizer:
    if content := companion("tokenizer.json"):
        return tokenizer_from_json(content.decode(errors="replace"))
    if (pieces := companion("vocab.json")) and (merges := companion("merges.txt")):
        return _byte_pair_tokenizer(pieces, merges)
    if file := given.get("data.tokenizer_file"):
        try:
            return tokenizer_from_json(Path(file).read_text("utf-8", errors="replace"))
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from None
    if vocabulary == 256:
        return ByteTokenizer()
    raise InputError(
        f"the weights come with no tokenizer for their {vocabulary:,} ids. Put its tokenizer.json beside them."
    )


def _byte_pair_tokenizer(pieces: bytes, merges: bytes) -> Tokenizer:
    """GPT-2's tokenizer from its two older files."""
    from tokenizers import ByteLevelBPETokenizer

    try:
        ids = json.loads(pieces)
        pairs = [line.split(" ") for line in merges.decode().splitlines() if line and not line.startswith("#version")]
        library = ByteLevelBPETokenizer(ids, [(left, right) for left, right in pairs])
    except Exception as error:  # the library raises Exception itself
        raise InputError(f"vocab.json and merges.txt are not a byte-pair tokenizer: {str(error)[:200]}") from None
    if END_OF_TEXT in ids:
        library.add_special_tokens([END_OF_TEXT])
    return LibraryTokenizer(library.to_str())
