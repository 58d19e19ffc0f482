"""Read SQL tables and queries as Arrow chunks, exactly."""
