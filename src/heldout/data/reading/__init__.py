"""Reads text: from files to bytes, to text or a table's records, to documents and lines."""
