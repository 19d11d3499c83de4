"""Calling a user's constructor, and seeding the generators that it may draw from: PyTorch's, NumPy's and Python's."""

import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tinygpt.own_code.inputs import watching_arguments
from tinygpt.own_code.loading import Factory, definition, load, located_errors

_CPU = torch.device("cpu")


def loaded(kind: str, code: str | None) -> Callable[..., Any]:
    """The class or function that `kind` names. Only a process's first call imports, so that uses no run's seed."""
    with seeded(0), located_errors(kind), watching_arguments():
        return load(kind, code)


@contextmanager
def built(factory: Factory, seed: int, /, *arguments: Any, **keywords: Any) -> Iterator[tuple[Any, str]]:
    """What the factory makes, and where it is defined. In the block too, draws are seeded and errors get their line."""
    make = loaded(factory.kind, factory.code)
    where = definition(make) or factory.kind
    with seeded(seed), located_errors(where), watching_arguments():
        try:
            made = make(*arguments, **keywords, **json.loads(factory.options))
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # It was raised inside, not by the call.
                raise
            given = ", ".join(["…"] * len(arguments) + [f"{name}=…" for name in keywords])
            raise TypeError(
                f"{error}. It is called as {factory.kind.rpartition(':')[2]}({given}, **options)."
            ) from None
        yield made, where


def seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed the generators, that of `device` too. Afterwards they are as the caller left them."""
    outer = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        seed_python_and_numpy(seed)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(outer[0])
            np.random.set_state(outer[1])
