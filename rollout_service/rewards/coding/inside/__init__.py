"""The programs that run inside the `code` reward's sandbox: the tests in one process, and the model's code in another.

The sandbox may be a container without this package. So these modules are sent there as text, and import only the
standard library and each other, as `from MODULE import NAME`.
"""
