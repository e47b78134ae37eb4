"""What the trainer and the service both know about weights: names, shapes, files and digests."""
