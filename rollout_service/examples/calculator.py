"""An environment with one tool. The model may write <calc>12 * 7</calc>, and reads the result in its next turn."""

import ast
import operator
import re
from typing import Any

INSTRUCTION = "To calculate, write <calc>EXPRESSION</calc> and wait for the result. End with the answer as a number."
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


class Calculator:
    async def start(self, prompt: str, answer: str) -> list[dict[str, str]]:
        self.answer = float(answer)
        self.calls = 0
        return [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": prompt}]

    async def step(self, completion: str) -> str | dict[str, float]:
        if call := re.search(r"<calc>(.{1,200}?)</calc>", completion, re.DOTALL):
            self.calls += 1
            try:
                return f"Result: {_value_of(ast.parse(call[1].strip(), mode='eval').body):.12g}"
            except (SyntaxError, ValueError, ArithmeticError):
                return "That cannot be calculated. Use numbers, brackets and + - * /."
        numbers = re.findall(r"-?\d+(?:\.\d+)?", completion.replace(",", ""))
        return {"reward": float(bool(numbers) and float(numbers[-1]) == self.answer), "tool_calls": self.calls}


def _value_of(node: ast.expr) -> float:
    """Model output is never given to `eval`."""
    match node:
        case ast.Constant(int(value) | float(value)):
            return float(value)
        case ast.UnaryOp(ast.USub(), operand):
            return -_value_of(operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return float(_OPERATORS[type(op)](_value_of(left), _value_of(right)))
    raise ValueError("not arithmetic")
