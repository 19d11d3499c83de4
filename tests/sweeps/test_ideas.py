"""`tinygpt try` and the record of a study, with tiny runs in this process."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

import tinygpt as package
from tests.rigs.stores import HARMS, attempt_in_process, harm, table, try_here
from tinygpt.store.backends.folder import FolderFiles
from tinygpt.store.store import Store
from tinygpt.store.studies import Study
from tinygpt.system.errors import InputError, Rejected, RunsFailed, TinyGPTError

FILE = """\
name = "study"
corpora = ["text.txt"]
context = 8
training = { steps = 20, batch_size = 16 }
audit.windows = 2
evaluation.windows = 4096
optimizer.learning_rate = 0.001
"""
RATE = "optimizer.learning_rate"
BETTER, BEST, WORSE = {RATE: 0.01}, {RATE: 0.03}, {RATE: 0.0001}
WILD = {"optimizer.schedule": "noam", RATE: 1e200}
STORE = "tinygpt-store"


def write_study(folder):
    (folder / "study").mkdir()
    (folder / "study/text.txt").write_text(" ".join(map(str, range(1500))))
    (folder / "study/sweep.toml").write_bytes(FILE.replace("\n", "\r\n").encode())
    return folder / "study"


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_study(tmp_path)


def edit(folder, old, new, name="sweep.toml"):
    content = (folder / name).read_bytes()
    assert old.encode() in content
    (folder / name).write_bytes(content.replace(old.encode(), new.encode()))


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """A folder with a study of four ideas, and what each try said."""
    folder = tmp_path_factory.mktemp("series")
    study, store = write_study(folder), folder / STORE
    said = [try_here(study, store, note="base"), try_here(study, store, WORSE, note="<b>slow</b>\x1b[2J")]
    edit(study, "0.001", "0.01")
    said += [try_here(study, store, note="fast"), try_here(study, store, {"audit.windows": 3})]
    return folder, said


@pytest.fixture
def tried(series, tmp_path, monkeypatch):
    """A copy of that, as the working folder."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(series[0], tmp_path, dirs_exist_ok=True) / "study"


def decisions(store=STORE):
    rows = package.results(store).ideas("study").collect()
    assert table(store, "ideas").equals(rows)
    return rows.select("idea", "decision", "champion").rows()


SERIES = [(0, "first", None), (1, "discarded", 0), (2, "kept", 0), (3, "identical", 2)]


def test_a_series_is_decided_at_the_least_cost_and_on_seeds_that_chose_nothing(series, tried, tinygpt_here):
    _, worse, better, same = said = series[1]
    assert decisions() == SERIES
    assert [it["trained"] for it in said] == [3, 3, 3 + 2 * better["seeds"] + 3, 1]
    assert worse["difference"] > 0 > better["difference_high"] > better["difference"] > better["difference_low"]
    assert (same["difference"], same["best"], better["flops_ratio"]) == (0, 2, 1)
    assert "-optimizer.learning_rate = 0.001\n+optimizer.learning_rate = 0.01\n" in better["diff"]
    assert json.loads(tinygpt_here("ideas", "--json").stdout) == [{k: it[k] for k in it if k != "best"} for it in said]

    later = try_here(tried, STORE, BEST)
    members = table(STORE, "members")
    # The two sweeps share only the seeds that the winner was scored on after it had won.
    of_winner, judged = (set(members.filter(sweep_id=it["sweep_id"])["seed"]) for it in (better, later))
    assert of_winner & judged == {1000, 1001, 1002} and min(judged) == 1000
    assert later["decision"] == "kept" and later["level"] == pytest.approx(0.05 * 2 * 10 / 11 / 12)
    assert package.results().compare("study")["baseline"].unique().to_list() == ["arm=idea 4"]


def test_trying_again_gives_the_same_answer_or_goes_on_from_the_same_seeds(study):
    try_here(study, STORE)
    slight = {RATE: 0.00106, "margin": 0.0, "optimizer.beta1": 0.5, "training.batch_size": 8}
    with mock.patch("tinygpt.sweeps.studies.attempt.level_of", return_value=1e-12):
        first = try_here(study, STORE, slight, max_seeds=5, note="slight")
    try_here(study, STORE, WORSE)
    assert first["decision"] == "unsure" and try_here(study, STORE, slight, max_seeds=5) == first | {"trained": 0}
    more = try_here(study, STORE, slight | {"max_seeds": 7, "seeds": "40-49"})
    assert (more["idea"], more["note"], more["seeds"], more["trained"], more["level"]) == (1, "slight", 7, 4, 1e-12)
    # Reworded, it is another idea, but it gets no other test.
    reworded = try_here(study, STORE, slight | {"audit.windows": 3}, max_seeds=7)
    assert (reworded["idea"], reworded["difference"], reworded["level"]) == (3, more["difference"], 1e-12)
    # An idea that was unsure is settled by a discard, even by one that rests on fewer seeds.
    settled = try_here(study, STORE, slight | {"margin": 9.0})
    assert (settled["idea"], settled["decision"], settled["trained"]) == (1, "discarded", 0)


def test_the_budget_is_what_the_champion_read_when_its_batches_ended_with_the_text(study):
    short = {"training.batches": "sequential", "training.batch_size": 512, "training.steps": 4}  # 512, 206, 512, 206
    try_here(study, STORE, short)
    assert try_here(study, STORE, short | {"training.steps": 1})["decision"] == "identical"
    assert try_here(study, STORE, WORSE)["flops_ratio"] == pytest.approx(1, abs=0.02)


def test_an_idea_gets_the_champions_flops(tried):
    longer = try_here(tried, STORE, {"training.steps": 60})
    assert (longer["decision"], longer["trained"]) == ("identical", 0)
    larger = try_here(tried, STORE, {"training.batch_size": 80, "training.steps": 100, "training.max_steps": 50})
    runs = table(STORE).filter(sweep_id=larger["sweep_id"], batch_size=80)
    assert set(runs["steps"]) == {4} and json.loads(runs["settings"][0])["training"]["steps"] == 8
    allowed = try_here(tried, STORE, {"training.steps": 60}, own_length=True)
    assert (allowed["decision"], allowed["flops_ratio"]) == ("kept", 3)
    assert try_here(tried, STORE)["decision"] == "identical"


def test_what_would_be_unfair_is_refused_and_changes_nothing(tried):
    (tried / "other.txt").write_text("a b " * 999)
    before = Store(STORE).files.list_under([""])
    for settings, words in [
        ({"corpora": "study/other.txt"}, "changes what is scored"),
        ({"data.training_share": 0.8}, "last 20%"),
        ({"validation": "study/other.txt"}, "changes what is scored"),
        ({"evaluation.windows": 2}, "evaluation.windows"),
        ({"metric": "training_loss"}, "the study is judged by"),
        ({f"grid.{RATE}": [0.1, 0.2]}, "an idea is one version"),
        ({"training.batch_size": 9999}, "more FLOPs"),
    ]:
        with pytest.raises(InputError, match=words):
            try_here(tried, STORE, settings)
    with pytest.raises(InputError, match="--max-seeds is 0"):
        try_here(tried, STORE, max_seeds=0)
    assert Store(STORE).files.list_under([""]) == before

    for error, outcome in {Rejected("it sees the future"): InputError, TinyGPTError("no memory"): RunsFailed}.items():
        with mock.patch("tinygpt.execution.jobs.run_isolated", side_effect=error), pytest.raises(outcome):
            try_here(tried, STORE, {RATE: 0.5 if outcome is InputError else 0.0002})
    assert decisions() == SERIES and try_here(tried, STORE, {RATE: 0.0002})["idea"] == 4


def test_an_idea_cannot_train_on_the_validation_text_or_change_the_units_of_its_metric(study):
    held = " ".join(map(str, range(7000, 7200)))
    (study / "held.txt").write_text(held)
    terms = {"validation": "study/held.txt", "metric": "gradient_norm"}
    try_here(study, STORE, terms)
    for change in ({"context": 4}, {"tune.space.data.tokenizer": ["bytes", "characters"]}):
        with pytest.raises(InputError, match="and so what is scored"):
            try_here(study, STORE, terms | change)
    edit(study, "1499", f"1499 {held[:200]}", "text.txt")
    with pytest.raises(InputError, match="win by memorizing"):
        try_here(study, STORE, terms)
    assert decisions() == SERIES[:1]


def test_other_training_data_contexts_and_several_corpora_are_judged_fairly(study):
    (study / "letters.txt").write_text("a b c d " * 500)
    (study / "held.txt").write_text(" ".join(map(str, range(2000, 2200))))
    held = BETTER | {"validation": "study/held.txt"}
    try_here(study, STORE, held | {"corpora": "study/letters.txt"})
    assert try_here(study, STORE, held)["decision"] == "kept"
    assert try_here(study, STORE, held | WORSE | {"context": 4})["metric"] == "bits_per_byte"

    both = {"name": "both", "corpora": ["study/text.txt", "study/letters.txt"]}
    try_here(study, STORE, both)
    found = try_here(study, STORE, both | WORSE | {"corpora": both["corpora"][::-1]})
    runs = package.results().frame(found["sweep_id"]).group_by("arm").agg("validation_loss").sort("arm")
    champion, idea = (sum(its) / 6 for its in runs["validation_loss"])
    assert found["trained"] == 6 and found["difference"] == pytest.approx(idea - champion)


def test_a_metric_to_maximize_and_runs_that_diverge(study):
    with pytest.raises(InputError, match="no champion yet"):
        try_here(study, STORE, WILD)
    higher = {"metric": "validation_loss", "maximize": True}
    assert try_here(study, STORE, higher | BETTER)["idea"] == 0
    assert try_here(study, STORE, higher | WILD)["reason"] == "it diverged more often than the champion"
    found = try_here(study, STORE, higher)
    assert found["decision"] == "kept" and found["difference_low"] > 0


def test_the_champion_is_tuned_as_the_idea_is_and_never_below_itself(study):
    try_here(study, STORE)
    wide = {f"tune.space.{RATE}": [0.001, 0.01], "optimizer.beta1": 0.89}
    found = try_here(study, STORE, wide, max_seeds=5)
    trials = package.results().trials(found["sweep_id"]).collect()
    assert trials.filter("chosen")["values"].to_list() == [json.dumps(BETTER)] * 2 and trials.height == 4
    assert abs(found["difference"]) < 0.05
    narrow = try_here(study, STORE, {f"tune.space.{RATE}": [1e-5, 1e-4]})
    assert narrow["decision"] == "discarded"


def test_a_tuned_idea_must_also_beat_the_champion_that_its_search_failed_to_find(study, tinygpt_here):
    try_here(study, STORE)
    longer = {f"tune.space.{RATE}": [0.001, 0.01], "training.steps": 60}
    assert try_here(study, STORE, longer, own_length=True)["decision"] == "kept"
    # The one trial of each search is far too slow, though less so for the idea, whose batches are smaller.
    unlucky = {f"tune.space.{RATE}": {"low": 1e-7, "high": 0.01, "log": True}, "tune.trials": 1}
    found = try_here(study, STORE, unlucky | {"training.batch_size": 8, "margin": 0.0})
    assert found["difference_high"] < 0 and found["decision"] == "discarded"
    assert found["reason"].endswith("against the champion at its own settings")
    arms = package.results().compare("study")["group"]
    assert sorted(arms) == [f"arm=idea {it}" for it in ("0", "0 tuned", "1", "1 tuned", "2")]
    tinygpt_here("verify")


@pytest.mark.parametrize("store", ["folder", pytest.param("s3", marks=pytest.mark.slow)], indirect=True)
def test_two_tries_at_once_get_their_own_numbers_and_seeds_and_only_one_wins(study, store):
    def race(*ideas):
        with ExitStack() as stack:
            attempts = [stack.enter_context(attempt_in_process(study, store, it)) for it in ideas]
            for attempt in attempts:
                attempt.planning.run()
            for attempt in attempts:
                attempt.work()
        return [(it.idea.number, it.idea.decision) for it in attempts]

    assert race({}, WORSE, {}) == [(0, "first"), (1, "unsure"), (0, "first")]
    assert try_here(study, store, WORSE)["idea"] == 1
    assert race(BETTER, BEST, BETTER) == [(2, "kept"), (3, "unsure"), (2, "kept")]
    assert [it.number for it in Study(Store(store), "study").tests] == [0, 1]
    assert decisions(store) == [(0, "first", None), (1, "discarded", 0), (2, "kept", 0), (3, "unsure", 0)]


def test_a_writer_that_loses_its_place_in_the_log_thinks_again(tried):
    ours, theirs, seen = Study(Store(STORE), "study"), Study(Store(STORE), "study"), []

    def entry():
        seen.append(len(ours.ideas))
        if len(seen) == 1:
            theirs.append(lambda: theirs.ideas[1].model_copy(update={"number": 4}))
        return ours.ideas[1].model_copy(update={"number": len(ours.ideas)})

    ours.append(entry)
    assert seen == [4, 5] and len(Study(Store(STORE), "study").ideas) == 6


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("part", "ideas"), [("000005-copy", 4), ("000006.json", 4), ("000006-copy", 5)])
def test_a_try_that_dies_at_any_write_of_the_record_is_finished_by_the_next(tried, tinygpt_here, part, ideas):
    real = FolderFiles._prepared

    def prepared(files, key):
        if part in key:
            raise Killed
        return real(files, key)

    with mock.patch.object(FolderFiles, "_prepared", prepared), pytest.raises(Killed):
        try_here(tried, STORE, BEST)
    assert package.results().ideas().collect().height == ideas
    again = try_here(tried, STORE, BEST)
    assert (again["idea"], again["decision"], again["best"]) == (4, "kept", 4)
    assert decisions() == [*SERIES, (4, "kept", 2)] and len(Study(Store(STORE), "study").tests) == 2
    tinygpt_here("verify")


def test_restoring_gives_the_very_bytes_and_loses_no_edit(tried, tinygpt_here):
    file, champion = tried / "sweep.toml", (tried / "sweep.toml").read_bytes()
    tinygpt_here("ideas", "study", "--restore", "0")
    assert file.read_bytes() == FILE.replace("\n", "\r\n").encode() and not list(tried.glob("*.earlier-*"))
    file.write_bytes(champion + b"# never tried")
    tinygpt_here("ideas", "study/sweep.toml", "--restore", "best")
    assert file.read_bytes() == champion
    assert (tried / "edits.earlier-1/sweep.toml").read_bytes().endswith(b"# never tried")
    file.write_bytes(b"not [ toml")
    tinygpt_here("ideas", "study", "--restore", "best")
    assert file.read_bytes() == champion

    shown = tinygpt_here("ideas", "study", "--show", "1").stdout + tinygpt_here("ideas").stdout
    assert "+optimizer.learning_rate=0.0001" in shown and "\x1b" not in shown
    for arguments, words in [(["--show", "9"], "0 to 3"), (["--restore", "x"], "`best`"), (["stud"], "'study'?")]:
        assert words in tinygpt_here("ideas", *arguments, status=2).stderr


def test_the_record_has_no_credentials_and_restores_nothing_outside_its_folder(study, tinygpt_here):
    Path("outer.toml").write_text("seed = 1  # https://user:hunter2@example.org/a?token=hunter2")
    edit(study, "context = 8", 'context = 8\nrecipe = "../outer.toml"')
    try_here(study, STORE, note="see https://user:hunter2@example.org")
    [idea] = Study(Store(STORE), "study").ideas
    assert "hunter2" not in f"{idea} {idea.version.contents()}" and "../outer.toml" in idea.diff
    tinygpt_here("ideas", "study", "--restore", "0")
    Path("outer.toml").write_text("seed = 2")
    assert "nothing was changed" in tinygpt_here("ideas", "study", "--restore", "0", status=2).stderr
    assert Path("outer.toml").read_text() == "seed = 2"


def test_a_linked_recipe_is_restored_after_the_link_has_moved(study, tinygpt_here):
    edit(study, "context = 8", 'context = 8\nrecipe = "link.toml"')
    for name in "ab":
        (study / f"{name}.toml").write_text(f"seed = 1  # {name}")
    (link := study / "link.toml").symlink_to("a.toml")
    try_here(study, STORE)
    link.unlink(), link.symlink_to("b.toml")
    tinygpt_here("ideas", "study", "--restore", "best")
    assert link.read_text().endswith("# a") and (study / "edits.earlier-1/b.toml").read_text().endswith("# b")


@pytest.mark.parametrize("how", HARMS)
def test_verify_finds_and_mends_the_record(tried, tinygpt_here, how):
    harmed = {harm(STORE, "000003.json", how), harm(STORE, "tables/ideas", how)}
    assert package.results().ideas().collect().height == 4
    assert {it["file"] for it in json.loads(tinygpt_here("verify", "--json", status=1).stdout)["faults"]} == harmed
    tinygpt_here("verify", "--repair")
    assert decisions() == SERIES

    harm(STORE, "000001.json", how), harm(STORE, "000001-copy", how)
    assert "verify --repair" in tinygpt_here("ideas", "study", status=1).stderr
    tinygpt_here("verify", "--repair")
    assert decisions() == [SERIES[0], *SERIES[2:]]


def test_prune_spares_the_record_and_the_champions_unless_the_study_is_named(series, tried, tinygpt_here):
    assert "has a champion" in tinygpt_here("prune", series[1][2]["sweep_id"], "--yes", status=2).stderr
    gone = json.loads(tinygpt_here("prune", "--older-than", "0", "--yes", "--json").stdout)["sweeps"]
    assert gone == [series[1][1]["sweep_id"], series[1][3]["sweep_id"]] and decisions() == SERIES
    tinygpt_here("verify")
    assert try_here(tried, STORE, WORSE)["trained"] == 3
    tinygpt_here("prune", "study", "--yes")
    assert list(Store(STORE).files.list_under([""])) == ["store.json"]


def test_a_bundle_has_the_champions_sweep_the_record_and_every_version(tried, tinygpt_here):
    tinygpt_here("bundle", "study", "--output", "out")
    assert Path("out/ideas/2/sweep.toml").read_bytes() == (tried / "sweep.toml").read_bytes()
    assert json.loads(Path("out/ideas.json").read_text()) == json.loads(tinygpt_here("ideas", "--json").stdout)
    summary = json.loads(tinygpt_here("sweep", "out/sweep.toml", "--dry-run", "--json").stdout)
    assert summary["planned"] == summary["reused"] > 10


def test_the_report_draws_the_series_and_evaluate_scores_each_champion(series, tried, tinygpt_here):
    tinygpt_here("report", "study")
    section = Path("report.html").read_text().partition('<section id="ideas">')[2].partition("</section>")[0]
    assert "<svg" in section and "&lt;b&gt;slow" in section and "discarded" in section

    Path("other.txt").write_text(" ".join(map(str, range(5000, 5200))))
    arguments = ("evaluate", "study", "--corpus", "other.txt", "--workers", "1")
    first, kept = json.loads(tinygpt_here(*arguments, "--json").stdout)
    assert (first["idea"], first["difference"], kept["idea"]) == (0, None, 2)
    assert kept["validation_difference"] == pytest.approx(series[1][2]["difference"])
    assert kept["difference_low"] < kept["difference"] < kept["difference_high"] < 0 < kept["loss"] < first["loss"]
    share = f"{kept['difference'] / kept['validation_difference']:.0%} of the gain holds"
    assert share in " ".join(tinygpt_here(*arguments).stdout.split())


MODEL = """\
import torch
from size import WIDTH

class Net(torch.nn.Module):
    def __init__(self, vocabulary, context):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(vocabulary, WIDTH), torch.nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens):
        return self.head(self.table(tokens))
"""


@pytest.mark.slow
def test_code_is_judged_from_the_command_and_the_flow(study, tinygpt, api):
    (study / "model.py").write_text(MODEL)
    (study / "size.py").write_text("WIDTH = 8\n")
    edit(study, "context = 8", 'context = 8\nmodel.kind = "model.py:Net"')
    assert json.loads(tinygpt("try", "study", "--json").stdout)["decision"] == "first"

    edit(study, "table(tokens)", "table(tokens.roll(-1, 1))", "model.py")
    with pytest.raises(InputError, match="future"):
        try_here(study, STORE)
    edit(study, ".roll(-1, 1)", "", "model.py")
    (study / "trained.bin").write_bytes(bytes(8))
    (study / "size.py").write_text(f"WIDTH = len(open({str(study / 'trained.bin')!r}, 'rb').read())")
    with pytest.raises(InputError, match=r"reads trained\.bin"):
        try_here(study, STORE)
    (study / "size.py").write_text("WIDTH = 8\n")
    edit(study, "8", "8  # wide", "size.py")
    with mock.patch("tinygpt.sweeps.studies.sides.cache_folder", Path), pytest.raises(InputError, match="--trust-code"):
        try_here(study, STORE)
    found = package.flows.try_idea(study / "sweep.toml", note="a comment", workers=1)
    assert (found["idea"], found["decision"], found["trained"]) == (1, "identical", 1)
    assert "+WIDTH = 8  # wide" in found["diff"] and "model.py" not in found["diff"]
    (study / "sweep.toml").write_text("not [ toml")
    tinygpt("ideas", "study/sweep.toml", "--restore", "best")
    assert (study / "size.py").read_text() == "WIDTH = 8\n"
