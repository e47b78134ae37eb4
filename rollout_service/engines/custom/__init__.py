"""Users' own engines: what one must give, the server that runs it, and the worker's side of that."""
