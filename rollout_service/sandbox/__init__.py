"""Each episode's own folders, and the sandbox that its commands run in."""
