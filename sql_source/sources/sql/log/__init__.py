"""Find changes in the server's own log. Only keys are taken from it, and those rows are read again."""
