"""Where rows come from, up to mapped chunks: SQL in one statement or in pieces, files, and memory."""
