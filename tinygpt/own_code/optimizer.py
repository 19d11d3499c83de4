"""A user's own `torch.optim.Optimizer`: its schedule, its two modes if it has them, and its state."""

import copy
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tinygpt.own_code.adapters import arguments_of
from tinygpt.own_code.attributes import from_tensors, to_tensors
from tinygpt.own_code.building import built, loaded
from tinygpt.own_code.loading import Factory, located_errors
from tinygpt.system.errors import InputError

TRAINED = "trained/"
"""How the names begin under which an optimizer with two modes saves the weights that it trains."""


class Change(NamedTuple):
    """What a parameter's group in the settings asks for."""

    rate: float
    """A multiple of the rate that the optimizer gave it."""
    weight_decay: float | None


class WrappedOptimizer:
    def __init__(
        self, factory: Factory, model: nn.Module, rate: float, changes: Mapping[Any, Change], seed: int
    ) -> None:
        """`changes` has an entry for each parameter to train."""
        self._parameters: list[Tensor] = [it for it in model.parameters() if it.requires_grad]
        self._kind = factory.kind
        names = list(arguments_of(loaded(factory.kind, factory.code)))
        takes_model = "model" in names and "model" not in json.loads(factory.options)
        arguments = [] if takes_model and names[0] not in ("params", "parameters") else [list(self._parameters)]
        with built(factory, seed, *arguments, **({"model": model} if takes_model else {}), lr=rate) as (made, where):
            self._inner: Any = made
            self._where = where
            if not isinstance(made, torch.optim.Optimizer):
                raise InputError(f"{where}: it should make a torch.optim.Optimizer, not a {type(made).__name__}")
            self._has_modes = all(callable(getattr(made, mode, None)) for mode in ("train", "eval"))
            if self._has_modes:
                self._inner.train()
        self.parts = list(_with_those_wrapped(made, set()))
        """The optimizer, and any that it wraps."""
        self._split_groups(changes, rate)
        # It may have given some of its groups a rate of their own. The schedule keeps their proportions.
        self._shares = [group.get("lr", rate) / rate for group in made.param_groups]
        self._trained: list[Tensor] | None = None
        """The weights that it trains, while the model has those to score."""

    def groups(self) -> dict[Tensor, dict[str, Any]]:
        """By parameter, the group that it is in, here or in a wrapped optimizer."""
        every = [group for part in reversed(self.parts) for group in getattr(part, "param_groups", ())]
        return {parameter: group for group in every for parameter in group["params"]}

    def _split_groups(self, changes: Mapping[Any, Change], rate: float) -> None:
        """Divide its groups where their parameters differ. Done afterwards, this needs nothing of its constructor."""
        unchanged, pieces = Change(1.0, None), dict[int, list[dict[str, Any]]]()
        if set(changes.values()) <= {unchanged}:
            return
        # A wrapper may share its list of groups, or only the groups, with the optimizers inside it.
        lists = {id(it): it for part in self.parts if (it := getattr(part, "param_groups", None))}
        for group in {id(group): group for groups in lists.values() for group in groups}.values():
            whole, places = dict(group), dict[Change, list[int]]()
            for place, parameter in enumerate(whole["params"]):
                places.setdefault(changes.get(parameter, unchanged), []).append(place)
            pieces[id(group)] = [group, *(dict(whole) for _ in range(len(places) - 1))]
            for piece, (change, its) in zip(pieces[id(group)], places.items(), strict=False):
                piece |= {key: [whole[key][i] for i in its] for key in ("params", "param_names") if key in whole}
                piece["lr"] = whole.get("lr", rate) * change.rate
                if change.weight_decay is not None:
                    if "weight_decay" not in whole:
                        raise InputError(
                            f"{self._where}: its param_groups have no weight_decay for optimizer.groups to set"
                        )
                    piece["weight_decay"] = change.weight_decay
        for groups in lists.values():
            groups[:] = [piece for group in groups for piece in pieces[id(group)]]

    @torch.no_grad()
    def use_scored_weights(self) -> None:
        """A schedule-free or averaging optimizer puts other weights into the model when it is told to `eval()`."""
        if self._has_modes and self._trained is None:
            self._trained = [parameter.clone() for parameter in self._parameters]
            with located_errors(self._where):
                self._inner.eval()

    @torch.no_grad()
    def use_trained_weights(self) -> None:
        if self._trained is not None:
            with located_errors(self._where):
                self._inner.train()
            # Switching back may round, and the result must not depend on how often the run was saved.
            for parameter, trained in zip(self._parameters, self._trained, strict=True):
                parameter.copy_(trained)
            self._trained = None

    def step(self, rate: float) -> None:
        for group, share in zip(self._inner.param_groups, self._shares, strict=True):
            group["lr"] = rate * share
        self._inner.step()
        for parameter in self._parameters:
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        """Call `use_scored_weights` before this and before `restore`."""
        with located_errors(self._where):
            state = to_tensors(self._inner.state_dict())
        return state | {f"{TRAINED}{index}": it for index, it in enumerate(self._trained or ())}

    def restore(self, state: dict[str, Tensor]) -> None:
        before = [(part, part.param_groups, part.state) for part in self.parts if hasattr(part, "state")]
        try:
            saved = from_tensors(state, self._parameters[0].device)
            self._inner.load_state_dict(copy.deepcopy(saved))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise InputError(f"the saved state does not fit {self._kind}: {error}") from None
        # Loading makes new groups and a new state, but a wrapper still holds the old ones. So refill those.
        for part, groups, its_state in before:
            if part.param_groups is not groups:
                for group, read in zip(groups, part.param_groups, strict=True):
                    group.update(read)
            if part.state is not its_state:
                its_state.clear()
                its_state.update(part.state)
            vars(part).update(param_groups=groups, state=its_state)
        # PyTorch has cast each parameter's state to that parameter's type, counters and all. Put it back as it was.
        in_order = (parameter for group in self._inner.param_groups for parameter in group["params"])
        for index, parameter in enumerate(in_order):
            if index in saved.get("state", ()):
                self._inner.state[parameter] = saved["state"][index]
        for index, trained in enumerate(self._trained or ()):
            trained.copy_(state.get(f"{TRAINED}{index}", self._parameters[index].detach()))


def _with_those_wrapped(holder: object, seen: set[int]) -> Iterator[torch.optim.Optimizer]:
    if id(holder) in seen:
        return
    seen.add(id(holder))
    if isinstance(holder, torch.optim.Optimizer):
        yield holder
        holder = vars(holder)
    for item in holder.values() if isinstance(holder, dict) else holder if isinstance(holder, list | tuple) else ():
        yield from _with_those_wrapped(item, seen)
