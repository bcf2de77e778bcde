"""Reads the records of CSV, Excel, JSON and Parquet files."""
