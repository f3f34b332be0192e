"""IPython's cells, in a notebook's kernel."""
