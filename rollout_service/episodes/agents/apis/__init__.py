"""The three chat APIs, each read into one form and written from it."""
