"""A run's record as Parquet: every step, group and sample. docs/reference/formats.md describes the format."""
