"""Read SQL tables as Arrow chunks, exactly."""
