"""One weight update, from the trainer to the engines' door: checking a checkpoint, and broadcasting tensors."""
