"""Where usage is stored: process memory, SQLite, PostgreSQL or Redis."""
