"""The decisions, as plain state machines: no Ray, asyncio, files, network or clock.

Start at `run.py`. Its `Run` takes `events`, gives `commands`, and joins the assembler's parts:

    batching/    which prompts are issued, and which groups fill which batch
    evaluation   the held-out sets
    dispatch     which engine makes which sample
    fleet        engines' health, and weight updates
    teachers     the scoring of accepted groups by other models
    stragglers   slow and draining engines
    control      the trainer's calls
    steerer      the calls that change a live run
    watchdog     the deadlines of the run as a whole
    view         what the run is doing, as a `snapshot`
    ledger       all that survives a crash

`scheduler` and `progress` run in each worker instead, which talks to the assembler in `messages`.
"""
