"""What the other packages share: schema, selection, results, configuration and errors."""
