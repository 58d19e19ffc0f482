"""The destinations beside DuckDB. They read through `extract`, and write what `load` works out."""
