"""An environment with one tool. The model may write <calc>12 * 7</calc>, and reads the result in its next turn."""

import ast
import operator
import re
from collections.abc import Callable

INSTRUCTION = "To calculate, write <calc>EXPRESSION</calc> and wait for the result. End with the answer as a number."
_OPERATORS: dict[type[ast.operator], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


class Calculator:
    """The environment of one episode. The first turn that calls no tool ends it, with its last number as the answer."""

    async def start(self, prompt: str, answer: str) -> list[dict[str, str]]:
        """Returns the opening messages."""
        self.answer = float(answer)
        self.calls = 0
        return [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": prompt}]

    async def step(self, completion: str) -> str | dict[str, float]:
        """Returns text for the model's next turn, or the scores that end the episode."""
        if call := re.search(r"<calc>(.{1,200}?)</calc>", completion, re.DOTALL):
            self.calls += 1
            try:
                expression = ast.parse(call[1].strip(), mode="eval").body
                return f"Result: {_value_of(expression):.12g}"
            except (SyntaxError, ValueError, ArithmeticError):
                return "That cannot be calculated. Use numbers, brackets and + - * /."
        numbers = re.findall(r"-?\d+(?:\.\d+)?", completion.replace(",", ""))
        is_right = bool(numbers) and float(numbers[-1]) == self.answer
        return {"reward": 1.0 if is_right else 0.0, "tool_calls": self.calls}


def _value_of(node: ast.expr) -> float:
    """Works out an arithmetic expression, so that the model's output is never given to `eval`."""
    match node:
        case ast.Constant(int(value) | float(value)):
            return float(value)
        case ast.UnaryOp(ast.USub(), operand):
            return -_value_of(operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value_of(left), _value_of(right))
    raise ValueError("not arithmetic")
