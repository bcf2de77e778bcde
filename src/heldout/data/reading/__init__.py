"""Streams the text of files and tables, whole or cut into lines and documents."""
