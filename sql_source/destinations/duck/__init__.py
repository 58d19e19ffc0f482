"""DuckDB as the destination."""
