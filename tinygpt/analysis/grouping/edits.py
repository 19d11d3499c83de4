"""Which settings differ between pooled sweeps although none varied them, as when a sweep file was edited.

No one plan knows this, so it is found by comparing their settings. Such a setting becomes an axis and enters the
groups' labels. Differences that merely follow from another arm, recipe or kind of model, or from tuning, do not.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tinygpt.analysis.grouping.selection import Selection
from tinygpt.settings.identity import is_identifying
from tinygpt.store.records import Configuration

# Runs that differ only in these belong to one group, or are told apart by their text.
_NO_EDITS = ("seed", "engine", "data.validation_sha256")


def varied_keys(every: Iterable[Configuration]) -> list[str]:
    """The keys that any of the sweeps varied, other than the corpus and those that cannot change a result."""
    keys = dict.fromkeys(key for configuration in every for key in configuration.varied)
    return [key for key in keys if key != "corpus" and not key.startswith(("checkpoint.", "generation."))]


def edited_keys(selection: Selection) -> list[str]:
    judged = [it for it in selection.configurations.values() if not it.only_tunes]
    every, varied = list({(it.group_id, it.facts.get("recipe")): it for it in judged}.values()), varied_keys(judged)
    if len(selection.plans) < 2 or len({it.group_id for it in every}) < 2:
        return []
    spaces = (search.space if (search := selection.search_of(it)) else {} for it in every)
    untuned = [{k: v for k, v in it.facts.items() if k not in its} for it, its in zip(every, spaces, strict=True)]

    def unlike(keys: Sequence[str], alike_in: Sequence[str]) -> list[str]:
        """Which of `keys` differ among the configurations that agree on the keys `alike_in`."""
        parts: dict[str, list[Mapping[str, Any]]] = {}
        for each, row in zip(every, untuned, strict=True):
            parts.setdefault(repr([each.facts.get(key) for key in alike_in]), []).append(row)
        return [key for rows in parts.values() if rows[1:] for key in keys if _differs(rows, key)]

    def edited(keys: Sequence[str], *alike_in: str) -> list[str]:
        # A key that differs within one sweep follows from its axes, so it is compared only at the same point of them.
        candidates = list(dict.fromkeys(unlike(keys, alike_in)))
        dependent = unlike(candidates, [*alike_in, "sweep_id"])
        at_one_point = unlike(list(set(dependent)), [*alike_in, "corpus", *varied])
        return [key for key in candidates if key not in dependent or key in at_one_point]

    keys = dict.fromkeys(key for it in every for key in it.values)
    rest = [key for key in keys if is_identifying(key) and key not in (*_NO_EDITS, *varied)]
    found = [
        *edited(["context", "recipe", "parent"], "arm"),
        *edited(["model.kind", "optimizer.kind"], "arm", "recipe"),
        *edited([key for key in rest if not key.startswith("optimizer.")], "arm", "recipe", "model.kind"),
        *edited([key for key in rest if key.startswith("optimizer.")], "arm", "recipe", "optimizer.kind"),
        *edited(["data.validation"], "corpus"),
    ]
    return [key for key in dict.fromkeys(found) if key not in varied]


def _differs(rows: Sequence[Mapping[str, Any]], key: str) -> bool:
    """A setting that a later release added may be missing, which does not count. An option or a group does."""
    return len({repr(row.get(key)) for row in rows if key in row or "options." in key or ".groups." in key}) > 1
