"""What every test shares: no outside connections, the reference data, and the installed command."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_"))]:
    del os.environ[name]
os.environ.pop("TINYGPT_STORE", None)
os.environ.update(
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
)

settings.register_profile("untimed", deadline=None, derandomize=True, database=None)
settings.load_profile("untimed")

ROOT = Path(__file__).parent.parent
COMMAND = str(Path(sys.executable).with_name("tinygpt"))


def need(found, reason):
    """Skip a test whose prerequisite is absent; in CI, fail it."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return found


@pytest.fixture(scope="session")
def shared():
    """The folder of real corpora and golden checkpoints."""
    folder = Path(os.environ.get("TINYGPT_SHARED", ROOT.parent / "shared")).resolve()
    need((folder / "golden").is_dir(), f"no reference data in {folder}; set TINYGPT_SHARED to its folder")
    return folder


@pytest.fixture
def tinygpt(tmp_path):
    """Run the installed command in the test's folder, and check its exit status."""

    def run(*arguments, status=0, env=None, input=None):
        done = subprocess.run(
            [COMMAND, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | (env or {}),
            input=input,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
