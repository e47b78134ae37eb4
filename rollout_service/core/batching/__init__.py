"""Which prompts are issued, and which groups fill which batch. The rest of the core speaks only to `Admission`."""
