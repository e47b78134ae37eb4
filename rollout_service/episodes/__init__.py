"""Making and scoring one sample."""
