"""Searching each group's settings, before the winners are judged on the sweep's own seeds."""
