"""What must hold of a store, worked out from its files with plain JSON and Polars."""

import json

import polars as pl

from tinygpt.store.store import Store


def _contents(store, folder, ending):
    files = Store(store).files
    return files.read_many(sorted(key for key in files.list_under([folder]) if key.endswith(ending)))


def rows(store, table):
    return [
        row
        for content in _contents(store, f"tables/{table}", ".parquet")
        for row in pl.read_parquet(content).to_dicts()
    ]


def records(store):
    return {record["run_id"]: record for record in map(json.loads, _contents(store, "runs", "/run.json"))}


def plans(store):
    return list(map(json.loads, _contents(store, "sweeps", "/plan.json")))


def violations(store):
    """Every stored run has exactly one row, and `members` equals the plans and agrees with the records."""
    found, stored = [], records(store)
    runs = [(row["run_id"], row["sweep_id"], row["validation_loss"]) for row in rows(store, "runs")]
    if sorted(runs) != sorted((name, it["sweep_id"], it["figures"]["validation_loss"]) for name, it in stored.items()):
        found.append(f"{len(stored)} records have {len(runs)} rows")
    for table, column in (("losses", "split"), ("metrics", "name"), ("audits", "activation")):
        keys = [(row["run_id"], row.get("step"), row[column]) for row in rows(store, table)]
        if {key[0] for key in keys} != stored.keys() or len(set(keys)) != len(keys):
            found.append(f"{table} does not match the records")
    members = rows(store, "members")
    planned = [
        (plan["sweep_id"], each["config_id"], seed, each["varied"])
        for plan in sorted(plans(store), key=lambda plan: f"{plan['sweep_id']}.parquet")
        for each in ([] if plan["pruned"] else plan["configurations"])
        for seed in each["seeds"]
    ]
    if [(row["sweep_id"], row["config_id"], row["seed"], json.loads(row["varied"])) for row in members] != planned:
        found.append("members does not equal the plans")
    if any((row["status"] == "completed") != (row["run_id"] in stored) for row in members):
        found.append("a member's status is not its record's")
    return found + _tuning_violations(rows(store, "trials"), members, stored)


def _tuning_violations(trials, members, stored):
    """Each trial is a run of its sweep and has that run's score. A group's winner is its best trial."""
    found, planned = [], {(row["sweep_id"], row["run_id"]) for row in members}
    if any(row["run_id"] and (row["sweep_id"], row["run_id"]) not in planned for row in trials):
        found.append("a trial is no member of its sweep")
    scored = [row for row in trials if row["score"] is not None]
    if any(row["run_id"] in stored and row["score"] not in stored[row["run_id"]]["figures"].values() for row in scored):
        found.append("a trial's score is not its run's")
    for group in {(row["sweep_id"], row["group"]) for row in trials if row["chosen"]}:
        own = [row for row in scored if (row["sweep_id"], row["group"]) == group]
        last = pl.DataFrame(own).filter(pl.col("rung") == pl.max("rung"))
        last = last.group_by("trial", "chosen").agg(pl.mean("score"))
        if last.filter("chosen")["score"].to_list() != [last["score"].min()]:
            found.append(f"the winner of {group} is not its best trial")
    return found
