"""Loading users' functions, and the one pool of killable processes in which they run."""
