"""`tinygpt try`: the sweep that sets an idea against the champion, the two sides in it, and their files."""
