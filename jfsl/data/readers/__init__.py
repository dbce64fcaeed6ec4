"""Readers of users' own folders, tables and stored features."""
