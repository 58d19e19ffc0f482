"""Pipelines and their runs. `table_load.load_table` is the path that every row takes."""
