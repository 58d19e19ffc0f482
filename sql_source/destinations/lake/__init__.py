"""Delta Lake tables as the destination, on disk or in S3."""
