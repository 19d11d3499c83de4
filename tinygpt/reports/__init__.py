"""Results for people: terminal tables, Markdown, charts and the HTML report."""
