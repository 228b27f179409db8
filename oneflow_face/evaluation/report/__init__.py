"""How `eval` presents its results: as text, a page, a plot and a table of scores."""
