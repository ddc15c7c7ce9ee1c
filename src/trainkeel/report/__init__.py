"""The HTML report, from a run folder's plain data."""
