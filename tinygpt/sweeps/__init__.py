"""From a sweep file to a plan, the state of a plan while it is trained, and the strategies that extend it."""
