"""Alembic's migrations. A released one never changes: add another to `versions`."""
