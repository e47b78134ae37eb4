"""The three chat APIs that agents may call. Each reads a `ChatRequest` and writes a `ChatReply`."""
