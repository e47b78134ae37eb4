"""The `math` reward, which finds, reads and compares a final answer. Only `algebra` imports math-verify."""
