"""Users' own engines: what one must give, and the server that runs it."""
