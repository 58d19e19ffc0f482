"""The DuckDB database in which rows are staged, compared and checked before they reach a destination."""
