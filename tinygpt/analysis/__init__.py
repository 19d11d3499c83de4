"""Selecting stored runs, grouping them, and the statistics that compare the groups."""
