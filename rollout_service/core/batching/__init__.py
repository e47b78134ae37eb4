"""Which prompts are issued, and which groups fill which batch. The rest of the core speaks only to `Admission`.

A group is admitted, settled (accepted, rejected or failed), and if accepted, placed in a batch. A full batch is sealed.
docs/batches.md tells the same from the outside.
"""
