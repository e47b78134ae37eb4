"""Loading users' functions, and the killable processes in which they run."""
