"""Stage a change set in DuckDB, and work out what it changes in its table. Nothing here writes to one."""
