"""The path of each file in a store, and how to tell those files from others in the same place.

tinygpt never checks, moves or deletes a file that is not its own, and never reads its own as part of a corpus.
"""

import hashlib
import re
import unicodedata

_SWEEP = r"[\w-]+-[0-9a-f]{12}"
_RUN = "[0-9a-f]{20}"
_HASH = "[0-9a-f]{64}"
_FOLDERS = "corpora|parents|code|tokens|runs|sweeps|studies|tables"
_SHAPES = [
    f"(corpora|parents|code)/{_HASH}",
    f"tokens/[0-9a-f]{{32}}/{_HASH}",
    rf"runs/{_RUN}/(run\.json|[^/]+-[0-9a-f]{{16}}\.\w+)",
    rf"sweeps/{_SWEEP}/(plan\.json|plan-copy\.json|outcomes\.json|report\.html)",
    rf"tables/(runs|losses|metrics|audits|members|trials)/{_SWEEP}\.parquet",
    rf"tables/evaluations/{_SWEEP}\.[0-9a-f]{{16}}\.parquet",
    rf"tables/ideas/{_SWEEP}\.parquet",
    rf"studies/{_SWEEP}/\d{{6}}(-copy)?\.json",
    rf"reports/{_SWEEP}\.html",
    r"packs/(plans|tables-[\w-]+)\.pack",
    r"running/[\w-]+\.[0-9a-f]{16}",
    r"sweeps/\.seen-[0-9a-f]{16}",
    rf"({_FOLDERS}|reports|packs|running|damaged)/([^/]+/)?\.[0-9a-f]{{16}}\.partial",
    rf"damaged/({_RUN}-\d+/[^/]+|({_FOLDERS})-[^/]*[0-9a-f]{{12}}[^/]*)",
]
_OWN = re.compile("|".join(_SHAPES))
_OWN_FOLDER = re.compile(rf"runs/{_RUN}|tokens/[0-9a-f]{{32}}|(sweeps|studies)/{_SWEEP}|damaged(/{_RUN}-\d+)?")


def is_own(key: str) -> bool:
    return bool(_OWN.fullmatch(key))


def is_own_folder(key: str) -> bool:
    return bool(_OWN_FOLDER.fullmatch(key))


def plan_key(sweep_id: str) -> str:
    return f"sweeps/{sweep_id}/plan.json"


def plan_copy_key(sweep_id: str) -> str:
    return f"sweeps/{sweep_id}/plan-copy.json"


def outcomes_key(sweep_id: str) -> str:
    return f"sweeps/{sweep_id}/outcomes.json"


def report_key(sweep_id: str) -> str:
    return f"sweeps/{sweep_id}/report.html"


def pooled_report_key(name: str) -> str:
    """The report on everything that a name or an id stands for, where that is not one sweep's own report."""
    return f"reports/{study_id_of(name)}.html"


def study_id_of(name: str) -> str:
    """A name as it stands in a path. No two names share it."""
    return f"{slug(name)}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:12]}"


def ideas_key(study_id: str) -> str:
    return f"tables/ideas/{study_id}.parquet"


def table_key(table: str, sweep_id: str) -> str:
    return f"tables/{table}/{sweep_id}.parquet"


def record_key(run_id: str) -> str:
    return f"runs/{run_id}/run.json"


def is_resume_state(key: str) -> bool:
    return key.rpartition("/")[2].startswith("resume-")


def slug(name: str) -> str:
    """A name as it can stand in a path, a URL or a glob."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_]+", "-", plain)[:60].strip("-") or "sweep"


def slug_of(sweep_id: str) -> str:
    """The part of a sweep's id that comes from its name."""
    return sweep_id.rpartition("-")[0]


def study_of(key: str) -> str | None:
    """The id of the study whose record or table this file is."""
    found = re.match(r"(?:studies|tables/ideas)/([^/.]+)", key)
    return found[1] if found else None


def sweep_of(key: str) -> str | None:
    """The id of the sweep whose plan, outcomes, report or table this file is."""
    top, *rest = key.split("/")
    if top == "tables" and key.endswith(".parquet") and rest[0] != "ideas":
        return rest[-1].partition(".")[0]
    return rest[0] if top == "sweeps" and len(rest) == 2 and not key.endswith(".partial") else None
