"""Images, from a row's field to a model's tensors. Pillow is imported only once there is one to open."""
