"""Queries, statistics, charts and the report."""
