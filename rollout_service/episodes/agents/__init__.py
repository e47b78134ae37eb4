"""Users' agents: their processes, the chat routes that they call, and the tree of a conversation."""
