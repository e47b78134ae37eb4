"""The `code` reward, which finds the code in a reply and runs it against the row's tests in a sandbox."""
