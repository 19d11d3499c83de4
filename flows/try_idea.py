"""Judge a study's files as they are now against its champion, and keep a winner."""

from typing import Any

from tinygpt.flows.sweep import run_sweep
from tinygpt.prefect_server import form_fields as form
from tinygpt.prefect_server.flow_runs import tinygpt_flow
from tinygpt.sweeps.spec.request import SweepRequest
from tinygpt.sweeps.studies.attempt import IdeaSweep, TryOptions


@tinygpt_flow
def try_idea(
    sweep_file: form.SweepFile = None,
    note: form.Note = None,
    name: form.Name = None,
    overrides: form.Overrides = None,
    max_seeds: form.IdeaSeeds = None,
    own_length: form.OwnLength = None,
    trust_code: form.TrustChampion = None,
    store: form.StoreLocation = None,
    workers: form.Workers = None,
    dask: form.Dask = None,
    slurm: form.Slurm = None,
) -> dict[str, Any]:
    """Judge the sweep file and the code that it names against the best version so far, and keep it if it is better.
    The first try of a name becomes the champion."""
    request = SweepRequest([sweep_file or ""], {"name": name}, overrides, store, workers, dask, slurm=slurm)
    return run_sweep(IdeaSweep(request, TryOptions(note, max_seeds, own_length, trust_code)))
