"""One HTML page from saved files. It loads no model."""
