"""From a sweep file to a plan, and from a plan to trained runs."""
