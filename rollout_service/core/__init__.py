"""Every decision of a run, as plain state machines: no Ray, asyncio, files, network or clock.

Start at `run.py`. Its `Run` takes `events`, gives `commands`, and joins these parts:

    batching/    which prompts are issued, and which groups fill which batch
    fleet/       the engines and the teachers' servers: their states, their weights, and which gets which work
    control/     the trainer's calls, evaluations, live changes and the run's timeouts
    report/      the snapshot and the metrics
    ledger       all that survives a crash

The assembler and the workers talk in `messages`.
"""
