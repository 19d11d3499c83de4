"""No token is stored or shown, no other user reaches a sweep's own server, and no name steers a terminal."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import polars as pl
import pytest
from tokenizers import ByteLevelBPETokenizer

from tests.rigs.processes import COMMAND, background, wait_for
from tests.rigs.servers import ask, prefect_home, responds
from tinygpt.system.urls import redacted_values, without_secrets

TEXT = "to be or not to be, that is the question\n" * 100
QUICK = ("--steps", 5, "--set", "audit.windows=2", "--set", "evaluation.windows=8", "--workers", 1)


@pytest.fixture
def web(tmp_path):
    (folder := tmp_path / "web").mkdir()
    (folder / "text.txt").write_text(TEXT)
    for size in (257, 260):
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator([TEXT], vocab_size=size, show_progress=False)
        tokenizer.save(str(folder / f"{size}.json"))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_a_token_in_a_url_is_used_and_then_found_nowhere(tinygpt, api, web, tmp_path):
    files = json.dumps([f"{web}/{size}.json?token=hunter2" for size in (257, 260)])
    sweep = ("sweep", *QUICK, "--corpus", f"{web}/text.txt?key=hunter2", "--set", f"grid.data.tokenizer_file={files}")
    done = tinygpt(*sweep, "--name", "secret", "--baseline", f"tokenizer_file={web}/260.json?token=hunter2")
    assert {row["baseline"] for row in json.loads(tinygpt("compare", "--json").stdout)} == {
        f"tokenizer_file={web}/260.json"
    }
    shown = [done.stdout, done.stderr, tinygpt("runs", "--json").stdout]
    shown += [tinygpt("describe", "--set", f"data.tokenizer_file={web}/257.json?token=hunter2").stdout]
    shown += [tinygpt("sweep", "--set", f"data.tokenizer_file={web}/no.json?token=hunter2", status=2).stderr]
    for path in filter(Path.is_file, (tmp_path / "tinygpt-store").rglob("*")):
        is_table = path.suffix == ".parquet"
        shown.append(pl.read_parquet(path).write_json() if is_table else path.read_text(errors="replace"))
    [flow_run] = [it for it in api.call("POST", "/flow_runs/filter") if it["name"].startswith("secret-")]
    wait_for(lambda: "write report" in str(api.of_flow_run("task_runs", flow_run["id"])))
    shown += [str(flow_run), *(str(api.of_flow_run(kind, flow_run["id"])) for kind in ("task_runs", "artifacts"))]
    shown.append(str(api.call("POST", "/logs/filter", logs={"flow_run_id": {"any_": [flow_run["id"]]}})))
    assert "260.json" in done.stdout and not [text[:200] for text in shown if "hunter2" in text]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:hunter2@host/a.txt?x=hunter2", "https://host/a.txt"),
        ("HTTPS://host/my file.txt?x=hunter2", "HTTPS://host/my file.txt"),
        ("cannot read https://h/a?hunter2 or tcp://u:hunter2@h:1. Why?", "cannot read https://h/a or tcp://h:1. Why?"),
        ('["http://h/a?k=hunter2", "s3://bucket/part-?.txt"]', '["http://h/a", "s3://bucket/part-?.txt"]'),
        ("http://h/a and http://h/b?k=hunter2 failed", "http://h/a and http://h/b failed"),
        ("--corpus http://h/a?x=it's&k=hunter2 or 'http://h/b?hunter2'.", "--corpus http://h/a or 'http://h/b'."),
        ("file=http://h/a?as=attachment; name=a b&k=hunter2 seed=3", "file=http://h/a seed=3"),
        ("http://h/a?k=hunter2 and http://h/b?x=1&k=hunter2", "http://h/a and http://h/b"),
        ("http://h/a#access_token=hunter2", "http://h/a"),
        ("http://me:pa/hunter2@h:80/a", "http://h:80/a"),
        ("http://h:80/me@home", "http://h:80/me@home"),
        ("s3://bucket/a#1?X-Amz-Signature=hunter2", "s3://bucket/a#1"),
        ("what?.txt", "what?.txt"),
    ],
)
def test_a_url_is_redacted_wherever_it_stands(text, expected):
    assert without_secrets(text) == expected


@pytest.mark.parametrize("query", ["q=it's here&k=hunter2", "k=a hunter2", "a=x y;k=hunter2", "to=http://b/ hunter2"])
def test_a_value_that_is_a_url_loses_its_whole_query(query):
    forms = ["{}", "data.tokenizer_file={}", 'corpora=["{}", "b.txt"]']
    given = {"key": [form.format(f"http://h/a?{query}") for form in forms]}
    assert redacted_values(given) == {"key": [form.format("http://h/a") for form in forms]}


@pytest.mark.slow
def test_an_escape_in_a_name_never_reaches_the_terminal(tinygpt, tmp_path):
    (tmp_path / (name := "red\x1b[31m.txt")).write_text(TEXT)
    sweep = ("sweep", *QUICK, "--corpus", name, "--corpus", f"./{name}")
    commands = [(*sweep, "--dry-run"), sweep, ("runs",), ("compare",)]
    outputs = [tinygpt(*command) for command in commands] + [tinygpt(*sweep, "--context", 900, status=2)]
    assert all("\x1b" not in it.stdout + it.stderr and "red\\x1b" in it.stdout + it.stderr for it in outputs)


@pytest.mark.slow
def test_a_sweeps_own_server_has_a_password(tmp_path):
    def listening(process):
        return [it for it in process.net_connections() if it.status == "LISTEN"]

    endless = ("sweep", "--corpus", "builtin:prose", "--steps", 10**8)
    with background(COMMAND, *endless, folder=tmp_path, env={"PREFECT_HOME": prefect_home(tmp_path)}) as sweep:
        [address] = sweep.until(lambda: [it.laddr for one in sweep.descendants("uvicorn") for it in listening(one)][:1])
        url = f"http://127.0.0.1:{address.port}/api"
        sweep.until(lambda: responds(f"{url}/health"))
        assert ask("POST", f"{url}/logs/filter").status_code == 401
        assert ask("GET", f"{url}/health", headers={"Host": "example.org"}).status_code == 403
        assert {it.stat().st_mode & 0o777 for it in tmp_path.glob("prefect.db*")} == {0o600}
