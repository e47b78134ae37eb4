"""Making and scoring samples beside one engine."""
