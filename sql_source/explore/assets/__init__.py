"""Tables, queries and files as assets, and the batches that they are cut into."""
