"""One weight update, from the trainer to the engines' door: checks, names, adapters and the broadcast."""
