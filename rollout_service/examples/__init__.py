"""Examples to read and copy. They are not part of the public interface."""
