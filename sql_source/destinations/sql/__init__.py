"""SQL databases as destinations: PostgreSQL, MySQL, SQLite, and any other that SQLAlchemy knows."""
