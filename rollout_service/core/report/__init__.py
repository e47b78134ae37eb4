"""What the run reports about itself. Reading it changes nothing."""
