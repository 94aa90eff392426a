"""Columns as users hold them: arrays and tables, their names, levels and gaps."""
