"""The input edge: from what users hold to checked rows."""
