"""Sources, resources and runs: extract, map, stage, check, publish."""
