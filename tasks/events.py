"""The Prefect events that users' automations can act on."""

from typing import Any

from prefect.events import emit_event

from tinygpt.execution.messages import RunRequest, RunResult
from tinygpt.store.records import Plan


def _emit(event: str, resource: str, name: str, **payload: Any) -> None:
    emit_event(event, {"prefect.resource.id": resource, "prefect.resource.name": name}, payload=payload)


def _about_run(event: str, request: RunRequest, result: RunResult) -> None:
    facts = {"run_id": request.run_id, "sweep": request.sweep, "sweep_id": request.sweep_id, "detail": result.detail}
    _emit(event, f"tinygpt.run.{request.run_id}", request.label, **facts)


def _about_sweep(event: str, plan: Plan, **payload: Any) -> None:
    _emit(event, f"tinygpt.sweep.{plan.sweep_id}", plan.sweep, sweep=plan.sweep, sweep_id=plan.sweep_id, **payload)


def run_failed(request: RunRequest, result: RunResult) -> None:
    _about_run("tinygpt.run.failed", request, result)


def drift(request: RunRequest, result: RunResult) -> None:
    _about_run("tinygpt.drift", request, result)


def corpus_changed(plan: Plan, corpus: str, before: str, after: str) -> None:
    _about_sweep("tinygpt.corpus.changed", plan, corpus=corpus, before=before, after=after)


def verdict_changed(plan: Plan, corpus: str, group: str, before: str, after: str) -> None:
    _about_sweep("tinygpt.verdict.changed", plan, corpus=corpus, group=group, before=before, after=after)
