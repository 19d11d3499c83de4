"""What a user's model or optimizer keeps in plain Python: attributes and globals, which no `state_dict()` holds.

A counter of steps is the usual case. A resumed run needs these back, so they are saved as tensors and JSON, in the
same way as an optimizer's state. What cannot be saved so is still watched: once it has changed, the run cannot resume.
"""

import inspect
import io
import json
import pickle
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from types import FunctionType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tinygpt.own_code.loading import definition, is_users_file, loaded_modules
from tinygpt.system.errors import InputError

_LAYOUT = "layout"
UNSAVED = "unsaved"
"""The entry of a state that names the attributes which it lacks."""
_OF_PYTORCH = {nn.Module: {*vars(nn.Module())}, torch.optim.Optimizer: {"state", "param_groups", "defaults"}}


def owners(model: nn.Module, optimizers: Sequence[object] = ()) -> dict[str, object]:
    """What can hold attributes, by the prefix of their names.

    These are the user's files and classes, the modules and optimizers, and the objects of the user's that they hold.
    """
    found: dict[str, object] = {}
    for file, module in loaded_modules().items():
        classes = (it for it in vars(module).values() if inspect.isclass(it) and it.__module__ == module.__name__)
        found |= {f"{file}:": module} | {f"{file}:{it.__name__}.": it for it in classes}
    found |= {f"self.{name}.".replace("..", "."): module for name, module in model.named_modules()}
    found |= {f"optimizer {index}.": it for index, it in enumerate(optimizers)}
    seen, waiting = set(map(id, found.values())), list(found.items())
    for prefix, owner in waiting:  # It grows by the objects that are found.
        for name, value in attributes({prefix: owner}):
            for index, it in enumerate(tree_leaves(value)):
                file = getattr(sys.modules.get(type(it).__module__), "__file__", "")
                is_plain = type(it) is SimpleNamespace or (is_users_file(file) and hasattr(it, "__dict__"))
                if is_plain and id(it) not in seen:
                    seen.add(id(it))
                    waiting.append((f"{name}." if it is value else f"{name}.{index}.", it))
    return dict(waiting)


def attributes(held_by: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    """Each attribute with its full name. Buffers that are not persistent are among them."""
    for prefix, owner in held_by.items():
        skipped = next((names for kind, names in _OF_PYTORCH.items() if isinstance(owner, kind)), ())
        for name, value in list(vars(owner).items()):
            if not name.startswith("__") and name not in skipped:
                yield prefix + name, value
        for name in getattr(owner, "_non_persistent_buffers_set", ()):
            yield prefix + name, getattr(owner, name)


class Attributes:
    """Follows, from now on, the attributes that belong to a model and its optimizers."""

    def __init__(self, model: nn.Module, optimizers: Sequence[object] = ()) -> None:
        self._owners, self._parameters = owners(model, optimizers), list(model.parameters())
        self._first = {name: self._digest(value) for name, value in attributes(self._owners)}

    def changed(self) -> list[str]:
        """The names of those that have changed, as a user would write them."""
        found = (name for name, value in attributes(self._owners) if self._digest(value) != self._first.get(name))
        return [name.rpartition(":")[2] for name in found]

    def state(self) -> dict[str, Tensor]:
        """Those that have changed."""
        changed, unsaved = {}, []
        for name, value in attributes(self._owners):
            if (digest := self._digest(value)) == self._first.get(name):
                continue
            if isinstance(digest, int):
                changed[name] = value
            else:
                unsaved.append(name.rpartition(":")[2])
        return to_tensors(changed, self._parameters) | ({UNSAVED: to_tensors(unsaved)[_LAYOUT]} if unsaved else {})

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of all that can be saved, changed or not."""
        savable = {name: it for name, it in attributes(self._owners) if isinstance(self._digest(it), int)}
        return deepcopy(to_tensors(savable, self._parameters))

    def restore(self, state: Mapping[str, Tensor]) -> None:
        device = self._parameters[0].device
        if UNSAVED in state:
            raise InputError(
                f"it lacks {' and '.join(from_tensors({_LAYOUT: state[UNSAVED]}, device)[:3])}, which training changed "
                "and which cannot be saved. Keep such state as numbers, tensors, lists and dicts"
            )
        now = dict(attributes(self._owners))
        for full_name, value in from_tensors(state, device, self._parameters).items():
            name = full_name.replace(":", ".").rpartition(".")[2]
            if self._digest(old := now.get(full_name)) == self._digest(value) and full_name in now:
                continue  # It may be a view of a weight, which must stay one.
            if isinstance(old, list | deque) and type(value) is type(old):
                old.clear()  # In place, since other objects may share it.
                old.extend(value)
            elif isinstance(old, dict) and isinstance(value, dict):
                old.clear()
                old.update(value)
            elif (owner := self._owners.get(full_name.removesuffix(name))) is not None:
                setattr(owner, name, value)

    def _digest(self, value: Any) -> int | bytes | None:
        """What changes when the value does: a number if it can be saved, and else a pickle that is never loaded."""
        with suppress(TypeError, RuntimeError):
            return hash(tuple(it.cpu().numpy().tobytes() for it in to_tensors(value, self._parameters).values()))
        followed = set(map(id, self._owners.values()))

        class Pickler(pickle.Pickler):
            def persistent_id(_, it: Any) -> Any:
                if isinstance(it, FunctionType) and definition(it):
                    return [id(it), vars(it), it.__defaults__, *(cell.cell_contents for cell in it.__closure__ or ())]
                if isinstance(it, GeneratorType):
                    return [id(it), dict(inspect.getgeneratorlocals(it))]
                is_compilers = type(it).__module__.startswith("torch._dynamo")
                if (
                    is_compilers
                    or id(it) in followed
                    or isinstance(it, nn.Parameter | type | ModuleType | FunctionType)
                ):
                    return id(it)
                return it.detach().cpu().flatten().view(torch.uint8).numpy() if isinstance(it, Tensor) else None

        with suppress(Exception):  # Whatever an object raises to refuse being pickled.
            Pickler(content := io.BytesIO()).dump(value)
            return content.getvalue()
        return None


def saved_names(state: Mapping[str, Any]) -> list[str]:
    """The names of the changed attributes in an engine's state, as a user would write them."""
    pairs = json.loads(state[key].tobytes())[1:] if (key := f"attributes/{_LAYOUT}") in state else []
    return [name.rpartition(":")[2] for name, _ in pairs]


def to_tensors(value: Any, parameters: Sequence[Tensor] | None = None) -> dict[str, Tensor]:
    """Nested Python values as named tensors.

    Given the model's `parameters`, it names those by their index, and refuses what would come back as something else.
    """
    tensors: dict[str, Tensor] = {}
    layout = json.dumps(_encode(value, tensors, parameters))
    return tensors | {_LAYOUT: torch.tensor(np.frombuffer(layout.encode(), np.uint8))}


def from_tensors(tensors: Mapping[str, Tensor], device: torch.device, parameters: Sequence[Tensor] = ()) -> Any:
    def decode(encoded: Any) -> Any:
        match encoded:
            case ["parameter", index]:
                return parameters[index]
            case ["array", tensor]:
                return decode(tensor).numpy()
            case ["scalar", tensor]:
                return decode(tensor).numpy()[()]
            case ["generator", state, place]:
                return torch.Generator(place).set_state(decode(state))
            case ["bfloat16", tensor]:
                return decode(tensor).bfloat16()
            case ["tensor", name, is_on_cpu]:
                return tensors[name] if is_on_cpu else tensors[name].to(device)
            case ["dict", *pairs]:
                return {decode(key): decode(item) for key, item in pairs}
            case ["deque", items, longest]:
                return deque(decode(items), longest)
            case ["list", *items]:
                return list(map(decode, items))
            case ["tuple", *items]:
                return tuple(map(decode, items))
        return encoded

    return decode(json.loads(tensors[_LAYOUT].numpy().tobytes()))


def _encode(value: Any, tensors: dict[str, Tensor], parameters: Sequence[Tensor] | None) -> Any:
    """The value as JSON, in which a list is a type's name and its parts. Its tensors are put into `tensors`."""

    def encode(part: Any) -> Any:
        return _encode(part, tensors, parameters)

    match value:
        case nn.Parameter() if parameters:
            with suppress(ValueError):
                return ["parameter", list(map(id, parameters)).index(id(value))]
        case tuple() if parameters and type(value) is not tuple:
            pass
        case torch.Generator():
            return ["generator", encode(value.get_state()), str(value.device)]
        case np.ndarray() | np.generic():
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return [kind, encode(torch.from_numpy(np.array(value)))]
        case None | bool() | int() | float() | str():
            return value
        case Tensor(dtype=torch.bfloat16):  # NumPy has no such type, and float32 holds it exactly.
            return ["bfloat16", encode(value.float())]
        case Tensor():
            tensors[name := str(len(tensors))] = value.detach()
            return ["tensor", name, value.is_cpu]
        case dict():
            return ["dict", *([encode(key), encode(item)] for key, item in value.items())]
        case deque():
            return ["deque", encode(list(value)), value.maxlen]
        case list() | tuple():
            return ["list" if isinstance(value, list) else "tuple", *(encode(item) for item in value)]
    raise TypeError(f"its state holds a {type(value).__name__}. Keep only tensors, numbers, lists and dicts there.")
