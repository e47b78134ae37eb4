"""The decisions, as plain state machines: no Ray, asyncio, files, network or clock."""
