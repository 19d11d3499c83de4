"""Prefect's database, where the home folder is on a shared file system."""

import os
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from prefect.settings import PREFECT_HOME, PREFECT_SERVER_DATABASE_CONNECTION_URL, temporary_settings

from tests.rigs.servers import ask, prefect_home
from tinygpt.prefect_server import database
from tinygpt.prefect_server.launch import temporary_server


@pytest.fixture
def home(tmp_path, monkeypatch):
    mounts = {"/": "ext4", tmp_path / "home": "nfs4", tmp_path / "home/scratch": "xfs"}
    partitions = [SimpleNamespace(mountpoint=str(place), fstype=kind) for place, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    monkeypatch.setattr(database, "LOCAL_DISK", tmp_path)
    (tmp_path / "home").mkdir()
    prefect_home(folder := tmp_path / "home/prefect")
    url = database.url_of(folder / "prefect.db")
    with temporary_settings({PREFECT_HOME: folder, PREFECT_SERVER_DATABASE_CONNECTION_URL: url}):
        yield folder


def test_the_innermost_mount_decides_what_is_shared(home, tmp_path):
    places = (home, tmp_path / "home/scratch/prefect", tmp_path / "homely")
    assert [database.is_shared(it) for it in places] == [True, False, False]
    assert not database.has_database_here()


@pytest.mark.slow
def test_a_server_keeps_its_history_in_a_private_copy_on_the_local_disk(home, tmp_path):
    with closing(sqlite3.connect(home / "prefect.db")) as earlier:
        earlier.execute("create table from_before (it)")
    before = (home / "prefect.db").read_bytes()
    with temporary_server("a:b", keep_history=True) as url:
        ask("POST", f"{url}/flows/", json={"name": "later"}, auth=("a", "b")).raise_for_status()
    [local] = tmp_path.glob(f"tinygpt-{os.getuid()}/*.db")
    with closing(sqlite3.connect(local)) as copy:
        assert copy.execute("select name, (select count(*) from from_before) from flow").fetchall() == [("later", 0)]
    assert (home / "prefect.db").read_bytes() == before and local.stat().st_mode & 0o077 == 0
    assert database.has_database_here()
