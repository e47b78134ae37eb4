"""The run folder: the ledger and the queued groups on disk, from which a run resumes."""
