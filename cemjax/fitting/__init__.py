"""Running a fit: every entry point finds a source of rows, and hands it to `solve`."""
