"""From a stored plan back to a sweep file that gives the same runs, and names no file of the machine that made it.

The plan has every group's settings and its values on the axes. So the file is rebuilt from those, and does not depend
on the files and flags that were submitted.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from tinygpt.analysis.grouping.conditions import as_text
from tinygpt.analysis.grouping.selection import Selection
from tinygpt.settings.data import READING_KEYS, SPLIT_KEYS
from tinygpt.settings.identity import is_tuning_seed
from tinygpt.settings.layers import Layer, as_toml, flatten, toml_key
from tinygpt.settings.own_code import CODE_KEYS
from tinygpt.settings.resolve import LENGTHS, SECTIONS, is_setting, recipe_names, resolve
from tinygpt.settings.run import Settings
from tinygpt.store.plans import read_plans
from tinygpt.store.records import Configuration, Plan, Range, Space
from tinygpt.store.store import Store
from tinygpt.sweeps.planning.points import group_of
from tinygpt.sweeps.sharing.bundled_files import BundledFiles
from tinygpt.sweeps.spec.seeds import format_seeds
from tinygpt.system.errors import DamageError, InputError
from tinygpt.system.store_paths import slug

Values = dict[str, Any]

# What a corpus's entry says, or what is filled in from files.
_IMPLIED = {"seed", *CODE_KEYS, *READING_KEYS, "data.kind", "data.validation_sha256", "data.tokenizer_sha256"}
_AUTOMATIC = ("engine", "device", "precision")
_NOT_INHERITED = {"training.max_steps": None, "data.encoding": None, "data.tokenizer_file": None, "engine": "auto"}
_FROM_A_CHECKPOINT = ("model.", "context", "data.vocabulary")


@dataclass(frozen=True)
class _Group:
    """A configuration that counts toward the sweep's verdicts."""

    configuration: Configuration
    seeds: list[int]
    values: Values
    """Its settings, as the file would write them."""
    space: Space
    axes: Values
    """Its value on each axis that has an effect on it."""
    arm: str | None
    base: Values
    """The settings that it would have if the file set none."""

    def chosen(self) -> Values:
        """The settings that a plain line must give it, if they are not its base's."""
        varying = (*self.axes, *self.space)
        varying += LENGTHS if set(varying) & set(LENGTHS) else ()
        return {
            key: value
            for key, value in self.values.items()
            if _is_written(key, self.values) and not any(f"{key}.".startswith(f"{it}.") for it in varying)
        }


def _is_written(key: str, values: Values) -> bool:
    table, _, name = key.partition(".")
    if section := SECTIONS.get(table):
        return key not in _IMPLIED and not section.is_ignored(name, is_own=bool(values.get(f"{table}.code")))
    return not (
        key in _IMPLIED
        or (key in LENGTHS and values[key] is None)
        or (key in SPLIT_KEYS and values.get("data.validation_sha256"))
        or (key == "data.tokenizer" and values[key] in ("file", "ids"))
    )


class ResolvedSweep:
    def __init__(self, store: Store, plans: Sequence[Plan], name: str | None = None) -> None:
        """The newest of `plans`, with the seeds that the others gave its groups, as earlier nights do."""
        self.plan, self.files = plans[-1], BundledFiles(store)
        self.name = name or self.plan.sweep
        self.notes: list[str] = []
        """Where the file may not give the same runs."""
        if any(search.chosen is None for search in self.plan.searches):
            raise InputError(f"the tuning of sweep {self.plan.sweep} has not finished. Submit it again first.")
        seeds = defaultdict[str, dict[int, None]](dict)
        for each in (each for plan in plans for each in plan.configurations):
            seeds[each.config_id] |= dict.fromkeys(seed for seed in each.seeds if not is_tuning_seed(seed))
        judged = [it for it in self.plan.configurations if it.seeds and not it.only_tunes]
        if not judged:
            raise InputError(f"sweep {self.plan.sweep} has no runs.")
        if others := sum(len(seeds[name]) for name in seeds.keys() - {it.config_id for it in judged}):
            self.notes.append(f"{others} runs of earlier sweeps of this name are left out. Give such a sweep's id.")

        self._starts = {it.parent for it in judged if it.parent}
        self.parent_plan = _continued_plan(store, self.plan) if len(self._starts) > 1 else None
        """The sweep whose runs this one continues. It has to be trained first."""
        parents = self.parent_plan.configurations if self.parent_plan else []
        self._by_run = {run_id: it for it in parents for run_id in it.run_ids()}
        self._keeps_corpora = bool(parents) and all(_texts(it) == _texts(self._parent(it)) for it in judged)
        groups = [self._group(it, list(seeds[it.config_id])) for it in judged]
        self._groups = groups if self.parent_plan else self._with_recipes(groups)
        self._seeds = sorted({seed for group in groups for seed in group.seeds})
        self.text = "\n".join([*self._lines(), ""])

    @property
    def parent_name(self) -> str:
        assert self.parent_plan
        return self.parent_plan.sweep + "-parent" * (self.parent_plan.sweep == self.name)

    def _parent(self, configuration: Configuration) -> Configuration:
        assert configuration.parent
        return self._by_run[str(configuration.parent.run_id)]

    def _group(self, configuration: Configuration, seeds: list[int]) -> _Group:
        values, varied, base = self.files.settings(configuration), dict(configuration.varied), {}
        if self.parent_plan:  # A label that it has from its parent is no axis of this sweep.
            parent = self._parent(configuration)
            varied = {key: it for key, it in varied.items() if key not in parent.varied or f"parent.{key}" in varied}
            base = flatten(parent.settings) | _NOT_INHERITED | {"recipe": values["recipe"]}
        # An axis that has no effect on a group is None there, whatever the setting's value.
        is_heeded = {
            key: it is not None or values.get(key, "") is None for key, it in varied.items() if is_setting(key)
        }
        axes = {key: values.get(key, varied[key]) for key, heeded in is_heeded.items() if heeded}
        space = next((it.space for it in self.plan.searches if group_of(it) == group_of(configuration)), {})
        axes = {key: value for key, value in axes.items() if key not in space}
        return _Group(configuration, seeds, values, space, axes, varied.get("arm"), base)

    def _with_recipes(self, groups: Sequence[_Group]) -> list[_Group]:
        """The groups with their recipes as bases. A user's own recipe is written out as a file."""
        recipes: dict[str, tuple[str, Values]] = {}
        for name in dict.fromkeys(group.values["recipe"] for group in groups):
            if name in recipe_names():
                recipes[name] = name, _settings_of(name)
                continue
            own = {key: it for g in reversed(groups) if g.values["recipe"] == name for key, it in g.chosen().items()}
            own = {key: it for key, it in own.items() if key not in ("recipe", *LENGTHS)}
            own |= next(_length(group) for group in groups if group.values["recipe"] == name)
            changes = {key: it for key, it in own.items() if it != _settings_of(None).get(key)}
            path = f"{slug(name)}{'-recipe' * (slug(name).lower() == 'sweep')}.toml"
            self.files.add(path, "\n".join([*_assignments(changes), ""]))
            recipes[name] = path, _settings_of(None) | dict.fromkeys(LENGTHS) | own

        def based(group: _Group) -> _Group:
            given, base = recipes[group.values["recipe"]]
            unknown = ("recipe", *(_FROM_A_CHECKPOINT if self._starts else ()))
            return replace(
                group,
                values=group.values | {"recipe": given},
                axes=group.axes | ({"recipe": given} if "recipe" in group.axes else {}),
                base={key: value for key, value in base.items() if not key.startswith(unknown)},
            )

        return list(map(based, groups))

    def _lines(self) -> Iterator[str]:
        arms = {
            arm: [it for it in self._groups if it.arm == arm] for arm in dict.fromkeys(it.arm for it in self._groups)
        }
        plain = {arm: self._plain(groups) for arm, groups in arms.items()}
        first, *others = plain.values()
        shared = {key: value for key, value in first.items() if all(it.get(key, ...) == value for it in others)}
        yield f"# The sweep {as_toml(self.plan.sweep_id)}, as it was planned."
        yield from _assignments({"name": self.name, "seeds": format_seeds(self._seeds)} | self._start() | self._rule())
        if not self._keeps_corpora:
            entries = {it.configuration.corpus: self.files.corpus(it.configuration) for it in self._groups}
            yield from ["corpora = [", *(f"  {as_toml(entry)}," for entry in entries.values()), "]"]
            yield 'data.format = "bytes"'
        yield from _assignments(shared | self._tuning())
        for arm, groups in arms.items():
            own = {key: value for key, value in plain[arm].items() if key not in shared}
            own |= {f"grid.{key}": values for key, values in _grid(groups).items()}
            for key, entry in (item for group in groups for item in group.space.items()):
                own[f"tune.space.{key}"] = entry.model_dump() if isinstance(entry, Range) else entry
            yield from [] if arm is None else ["", f"[arms.{as_toml(arm)}]"]
            yield from _assignments(own)
        for rule in (rule for groups in arms.values() for rule in self._exclusions(groups)):
            yield from ["", "[[exclude]]", *_assignments(rule)]

    def _plain(self, groups: Sequence[_Group]) -> Values:
        """The plain settings that give an arm's groups their values."""
        wanted, changes = defaultdict[str, list[Any]](list), {}
        for group in groups:
            for key, value in group.chosen().items():
                wanted[key].append(value)
                if value != group.base.get(key, ...):
                    changes[key] = value
        for key in [key for key, value in changes.items() if any(it != value for it in wanted[key])]:
            if key in _AUTOMATIC:
                del changes[key]
                changes |= {} if len({group.values["recipe"] for group in groups}) > 1 else {key: "auto"}
                self.notes.append(
                    f"Its runs differ in their {key}, so `auto` chooses. It may choose otherwise elsewhere."
                )
            else:
                self.notes.append(f"Its runs differ in {key}, which is no axis, so some get other ids.")
        return {key: changes[key] for key in sorted(changes, key=lambda key: key != "recipe")}

    def _start(self) -> Values:
        if not self.parent_plan:
            return {"start_from": self.files.parent(*self._starts)} if self._starts else {}
        used = [self._parent(group.configuration).varied for group in self._groups]
        labels = (item for it in self._by_run.values() if not it.only_tunes for item in it.varied.items())
        where = [f"{key}!={as_text(value)}" for key, value in labels if all(it.get(key) != value for it in used)]
        return {"start_from": self.parent_name} | ({"where": list(dict.fromkeys(where))} if where else {})

    def _rule(self) -> Values:
        """How it is judged. The seeds that `until_decided` came to are listed, so that is left out."""
        rule = {key: it for key, it in (self.plan.rule or {}).items() if key != "max_seeds" and it not in (None, [])}
        for group, at in product(self._groups, range(len(rule.get("baseline", ())))):
            for key, value in group.axes.items():  # A baseline may name a file, which is now in the bundle.
                old = as_text(group.configuration.varied[key])
                if key != "recipe" and rule["baseline"][at].endswith(f"={old}") and as_text(value) != old:
                    rule["baseline"] = [*rule["baseline"][:at], f"{key}={value}", *rule["baseline"][at + 1 :]]
        return rule

    def _tuning(self) -> Values:
        if not (searches := self.plan.searches):
            return {}
        return {
            "tune.trials": max(it.budget for it in searches),
            "tune.sampler": next((it.sampler for it in searches if it.sampler != "grid"), "grid"),
            "tune.seeds_per_trial": len(searches[0].seeds),
            "tune.rungs": searches[0].rungs,
        }

    def _exclusions(self, groups: Sequence[_Group]) -> Iterator[Values]:
        """A rule for each point of an arm's grid that lacks some or all of the seeds."""
        corpora = [] if self._keeps_corpora else list(dict.fromkeys(it.configuration.corpus for it in self._groups))
        grid, seeds = _grid(groups), defaultdict[str, set[int]](set)
        shapes = {tuple(key for key in grid if key in group.axes) for group in groups}
        for group in groups:
            place = [
                group.configuration.corpus if corpora else "",
                [(key, group.axes[key]) for key in grid if key in group.axes],
            ]
            seeds[repr(place)].update(group.seeds)
        for corpus, *values in product(corpora or [""], *grid.values()):
            point = dict(zip(grid, values, strict=True))
            had = set().union(*(seeds[repr([corpus, [(key, point[key]) for key in keys]])] for keys in shapes))
            if lacking := [seed for seed in self._seeds if seed not in had]:
                labels = {key: it for key, it in {"corpus": corpus, "arm": groups[0].arm}.items() if it}
                rule = labels | {key: [it] if isinstance(it, list) else it for key, it in point.items()}
                yield rule | ({"seed": format_seeds(lacking)} if had else {})


def with_sweep_files(store: Store, selection: Selection) -> Selection:
    """The selection with a resolved file for each of its sweeps' names, for the report. Not every plan can have one."""
    texts = []
    for name in dict.fromkeys(plan.sweep for plan in selection.plans):
        with suppress(InputError, DamageError):
            text = ResolvedSweep(store, [plan for plan in selection.plans if plan.sweep == name]).text
            texts.append(f"# `tinygpt bundle` writes this file, with the files that it names.\n{text}")
    return replace(selection, sweep_files=texts)


def _grid(groups: Sequence[_Group]) -> dict[str, list[Any]]:
    """An arm's axes, each with its values in the plan's order. One that is unset throughout is another arm's."""
    grid = defaultdict[str, dict[str, Any]](dict)
    for group in groups:
        for key, value in group.axes.items():
            grid[key][repr(value)] = value
    return {key: list(values.values()) for key, values in grid.items() if list(values.values()) != [None]}


def _length(group: _Group) -> Values:
    return {key: value for key in LENGTHS if (value := group.values.get(key)) is not None}


def _assignments(values: Mapping[str, Any]) -> list[str]:
    return [f"{toml_key(key)} = {as_toml(value)}" for key, value in values.items()]


def _texts(configuration: Configuration) -> tuple[str, str | None]:
    return configuration.corpus_sha256, configuration.settings["data"].get("validation_sha256")


@cache
def _settings_of(recipe: str | None) -> Values:
    """A built-in recipe's settings, or with None the defaults."""
    return flatten((resolve([Layer({"recipe": recipe})]) if recipe else Settings()).model_dump(mode="json"))


def _continued_plan(store: Store, plan: Plan) -> Plan:
    parents = {it.parent.run_id for it in plan.configurations if it.parent}
    for other in read_plans(store):
        if not other.pruned and parents <= set(other.run_ids()):
            return other
    raise InputError(f"sweep {plan.sweep} continues runs that no one sweep in the store has. Submit their sweep again.")
