"""Decides which prompts are issued, and which groups fill which batch. Other parts call only `Admission`.

A group is admitted, settled (accepted, rejected or failed), and if accepted, placed in a batch. A full batch is sealed.
docs/reference/runtime.md describes this for users.
"""
