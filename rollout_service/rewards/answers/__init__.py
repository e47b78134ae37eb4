"""How the `math` reward finds a final answer, reads it and compares it. Only `algebra` imports math-verify."""
