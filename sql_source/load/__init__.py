"""Stage rows, work out what they change, and publish that to a destination."""
