"""An agent on the `openai` SDK alone. The model writes a sum, a calculator works it out, and the model reports it."""

import re

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam


def solve(base_url: str, api_key: str, prompt: str, answer: str) -> dict[str, float]:
    """Plays one episode. Only the last turn is scored, so calling the calculator has to pay for itself."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages: list[ChatCompletionMessageParam] = []

    def ask(text: str) -> str:
        messages.append({"role": "user", "content": text})
        reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content or ""
        messages.append({"role": "assistant", "content": reply})
        return reply

    call = re.search(r"(\d+) *\+ *(\d+)", ask(f"{prompt} Type the sum into the calculator."))
    display = int(call[1]) + int(call[2]) if call else "ERROR"
    numbers = re.findall(r"\d+", ask(f"It shows {display}. What is the answer?"))
    return {"reward": float(numbers[-1:] == [answer]), "tool_calls": float(call is not None)}
