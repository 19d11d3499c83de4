"""Prompts with answers, chats and joined columns, in each format that people save them in."""

import json
from pathlib import Path

import polars as pl
import pytest

from tinygpt.data.warnings import warn_of_data
from tinygpt.system.errors import InputError

SUMS = [
    {"Question": f"{a} + {b}", "hint": "add" if a % 2 else None, "answer": a + b} for a in range(9) for b in range(9)
]
PAIRS = {"prompt": ["question", "hint"], "answer": "answer"}
CHATS = [
    [("system", "Be brief."), ("user", f"Say {n}"), ("assistant", f"«{n}»"), ("user", "Thanks")] for n in range(60)
]


def jsonl(rows, name="rows.jsonl"):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name


def shown(dataset, split="tokens"):
    """Each example's text, with its scored tokens in brackets."""
    found = []
    for inputs, targets in getattr(dataset, split):
        end = (targets >= 0).nonzero()[0][-1] + 1
        tokens, scored = [*inputs[:end], targets[end - 1]], [False, *(targets[:end] >= 0)]
        assert all(target in (-100, token) for target, token in zip(targets, tokens[1:], strict=False))
        texts = (dataset.tokenizer.decode([it]) for it in tokens)
        found.append("".join(f"[{it}]" if is_scored else it for it, is_scored in zip(texts, scored, strict=True)))
    return sorted(it.replace("][", "") for it in found)


def test_only_answers_are_scored_and_every_format_gives_the_same_corpus(prepared):
    _, dataset = prepared(jsonl(SUMS), **PAIRS)
    assert shown(dataset) == sorted(
        f"{it['Question']}\n{'add' + chr(10) if it['hint'] else ''}[{it['answer']}\n]" for it in SUMS
    )
    frame = pl.DataFrame(SUMS)
    frame.write_parquet("a.parquet"), frame.write_ipc("a.arrow"), frame.write_json("a.json")
    frame.write_csv("a.csv", include_bom=True, line_terminator="\r\n", separator=";")
    for name in ("a.parquet", "a.arrow", "a.json", "a.csv"):
        assert prepared(name, **PAIRS)[1].corpus.sha256 == dataset.corpus.sha256


def test_the_assistants_turns_are_scored_however_a_chat_is_written(prepared):
    openai = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in CHATS]
    _, dataset = prepared(jsonl(openai), 64)
    assert shown(dataset) == sorted(f"system: Be brief.\nuser: Say {n}\nassistant: [«{n}»\n]" for n in range(60))

    names = {"user": "human", "assistant": "gpt", "system": "system"}
    sharegpt = [{"id": "a", "conversations": [{"from": names[r], "value": t} for r, t in chat]} for chat in CHATS]
    parts = [{"messages": [{"role": r, "content": [{"type": "text", "text": t}]} for r, t in chat]} for chat in CHATS]
    pl.DataFrame(sharegpt).write_parquet("a.parquet")
    pl.DataFrame({"messages": [json.dumps(it["messages"]) for it in openai]}).write_csv("a.csv")
    for name in ("a.parquet", "a.csv", jsonl(sharegpt, "a.jsonl"), jsonl(parts, "b.jsonl")):
        assert prepared(name, 64)[1].corpus.sha256 == dataset.corpus.sha256

    for row in openai:
        row["messages"][2]["weight"] = 0
        row["messages"].append({"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]})
    assert shown(prepared(jsonl(openai), 99)[1])[0].endswith('«0»\nuser: Thanks\nassistant: [{"name": "f"}\n]')


def test_several_columns_join_as_plain_text(prepared):
    _, dataset = prepared(jsonl(SUMS), 8, column=["question", "hint"])
    assert dataset.examples is None and dataset.corpus.path.read_text().startswith("0 + 0\n0 + 1\n")
    assert "\n1 + 0\nadd\n1 + 1\nadd\n" in dataset.corpus.path.read_text()


def test_a_prompt_stays_in_one_split_and_a_separate_validation_is_checked_for_it(prepared, caplog):
    _, dataset = prepared(jsonl(SUMS + [it | {"answer": "?"} for it in SUMS]), **PAIRS)
    training, validation = ({it.partition("[")[0] for it in shown(dataset, s)} for s in ("training", "validation"))
    assert validation and not training & validation

    settings, dataset = prepared(jsonl(SUMS[:60]), validation=jsonl(SUMS[50:70], "other.jsonl"), **PAIRS)
    assert list(warn_of_data([(settings, dataset, 1)]).values()) == [0.5] and "about 50%" in caplog.text


def test_examples_that_are_too_long_are_left_out_whole_and_counted(prepared, caplog):
    settings, dataset = prepared(jsonl(SUMS), 11, **PAIRS)
    assert len(dataset.tokens) == 81 - 12 and all(it.endswith("\n]") for it in shown(dataset))
    warn_of_data([(settings, dataset, 1)])
    assert "12 of its 81 examples do not fit the context of 11, and are left out. The longest needs 12" in caplog.text
    assert (
        "too long" in dataset.examples.part and "too long" not in prepared("rows.jsonl", 12, **PAIRS)[1].examples.part
    )


def test_rows_without_an_answer_are_named(prepared, caplog):
    _, dataset = prepared(jsonl([*SUMS[:40], {"Question": "?"}, {"answer": 1}, *SUMS[40:]]), **PAIRS)
    assert (
        len(dataset.tokens) == 81
        and "skipped 2 rows without a prompt or an answer: on line 41, on line 42" in caplog.text
    )


@pytest.mark.parametrize(
    ("rows", "data", "message"),
    [
        ([*SUMS, {"Question": "?", "answer": [1]}], PAIRS, r"has \[1\] on line 82"),
        (SUMS, {"prompt": "question"}, "a prompt needs an answer"),
        (SUMS, {"prompt": "question", "answer": "reply"}, "no column 'reply'.*data.answer=NAME"),
        (SUMS, {"prompt": ["question", "answer"], "answer": "answer"}, "in the prompt too"),
        (SUMS, {}, "set data.prompt and data.answer"),
        (SUMS, PAIRS | {"context": 4}, "no example of a split fits the context of 4"),
        (SUMS, PAIRS | {"validation": "builtin:prose"}, "no table"),
        (SUMS[:1] * 50, PAIRS, "too few different prompts"),
        ([{"messages": [{"role": "Ann", "content": "Hi"}]}], {}, "the role 'Ann' on line 1"),
        ([{"messages": ["Hi", "Hello"]}], {}, "'Hi' in place of a turn on line 1"),
        ([{"messages": [{"role": "user", "content": "Hi"}]}], {}, "no row with both a prompt and an answer"),
    ],
)
def test_mistakes(prepared, rows, data, message):
    with pytest.raises(InputError, match=message):
        prepared(jsonl(rows), **data)


def test_chats_that_are_saved_as_json_text_are_still_chats(prepared):
    chats = [[{"id": 1, "role": role, "content": text} for role, text in chat] for chat in CHATS]
    _, dataset = prepared(jsonl({"messages": it} for it in chats), 64)
    frame = pl.DataFrame({"messages": list(map(json.dumps, chats))})
    (
        frame.write_parquet("a.parquet"),
        frame.write_ipc("a.arrow"),
        frame.write_ndjson("a.jsonl"),
        frame.write_csv("a.csv"),
    )
    for name in ("a.parquet", "a.arrow", "a.jsonl", "a.csv"):
        assert prepared(name, 64)[1].corpus.sha256 == dataset.corpus.sha256


def test_a_column_of_system_prompts_opens_the_chats_that_have_none(prepared):
    chats = [[{"from": role, "value": text} for role, text in chat] for chat in CHATS]
    _, dataset = prepared(jsonl({"conversations": it} for it in chats), 64)
    rows = [{"system": "Be brief.", "conversations": it[n % 2 :]} for n, it in enumerate(chats)]
    assert prepared(jsonl(rows), 64)[1].corpus.sha256 == dataset.corpus.sha256


@pytest.mark.parametrize(
    "turn",
    [
        {"tool_calls": '[{"name": "f"}]'},
        {"tool_calls": {"name": "f"}},
        {"function_call": {"name": "f"}, "tool_calls": float("nan")},
    ],
)
def test_a_tool_call_is_scored_however_it_is_written(prepared, turn):
    rows = [{"messages": [{"role": "user", "content": n}, {"role": "assistant", **turn}]} for n in range(60)]
    assert shown(prepared(jsonl(rows), 64)[1])[0] == 'user: 0\nassistant: [{"name": "f"}\n]'


def test_a_tables_summary_is_one_line(prepared):
    assert prepared(jsonl(SUMS), **PAIRS)[1].corpus.summary.endswith(r'begins ["0 + 0\n", "0\n"]')


def test_chats_that_the_assistant_opens_are_split_by_what_the_user_says(prepared):
    turns = [[("assistant", "Hello"), ("user", f"{n}"), ("assistant", "Yes")] for n in range(60)]
    _, dataset = prepared(jsonl([{"messages": [{"role": r, "content": t} for r, t in it]} for it in turns]), 64)
    assert 0 < len(dataset.validation) < len(dataset.training)
