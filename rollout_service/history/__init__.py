"""A run's record as Parquet: every step, group and sample. docs/history.md describes the format."""
