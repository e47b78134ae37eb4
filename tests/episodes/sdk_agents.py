"""Agents as their SDKs' and frameworks' own manuals would write them. Each adds 2 and 3, and then 4 and 5."""

import json
import os

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="true", HF_HUB_OFFLINE="1")
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"name": "add", "description": "Adds two numbers."}


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def openai_chat(base_url, api_key, prompt, stream):
    import openai

    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": prompt}]
    options = {"model": client.models.list().data[0].id, "temperature": 0.1}
    options["tools"] = [{"type": "function", "function": ADD | {"parameters": PARAMETERS}}]
    while True:
        if stream:
            usage = {"include_usage": True}
            with client.chat.completions.stream(messages=messages, stream_options=usage, **options) as events:
                completion = events.get_final_completion()
        else:
            completion = client.chat.completions.create(messages=messages, **options)
        [choice] = completion.choices
        assert completion.usage.total_tokens > completion.usage.completion_tokens > 0
        if choice.finish_reason != "tool_calls":
            return choice.message.content
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = add(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


async def openai_responses(prompt, stream):
    """It has only the environment's variables. With a stream it sends the history, and without one it does not."""
    import openai

    client = openai.AsyncOpenAI()
    items = [{"role": "user", "content": prompt}]
    tools = [{"type": "function", "parameters": PARAMETERS, **ADD}]
    options = {"model": "any", "instructions": "Be brief.", "tools": tools}
    while True:
        if stream:
            async with client.responses.stream(input=items, **options) as events:
                response = await events.get_final_response()
            items += response.output
        else:
            response = await client.responses.create(input=items, **options)
            options["previous_response_id"], items = response.id, []
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        for call in calls:
            result = add(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": str(result)})


def anthropic_messages(base_url, api_key, prompt, stream):
    import anthropic

    client = anthropic.Anthropic() if stream else anthropic.Anthropic(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": prompt}]
    options = {"model": client.models.list().data[0].id, "max_tokens": 4000, "system": "Be brief."}
    options["tools"] = [ADD | {"input_schema": PARAMETERS}]
    while True:
        if stream:
            with client.messages.stream(messages=messages, **options) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(messages=messages, **options)
        assert message.content[0].thinking == "Use the tool."
        if message.stop_reason != "tool_use":
            return message.content[-1].text
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": each.id, "content": str(add(**each.input))} for each in calls]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


async def openai_agents(prompt, stream):
    import agents

    agent = agents.Agent(name="Adder", instructions="Be brief.", tools=[agents.function_tool(add)])
    if not stream:
        return (await agents.Runner.run(agent, prompt)).final_output
    result = agents.Runner.run_streamed(agent, prompt)
    async for _ in result.stream_events():
        pass
    return result.final_output


def smolagents_tools(base_url, api_key, prompt):
    import smolagents

    model = smolagents.OpenAIModel("any", api_base=base_url, api_key=api_key)
    return str(smolagents.ToolCallingAgent([smolagents.tool(add)], model).run(prompt))


def smolagents_code(base_url, api_key, prompt):
    import smolagents

    model = smolagents.OpenAIModel("any", api_base=base_url, api_key=api_key)
    return str(smolagents.CodeAgent([smolagents.tool(add)], model).run(prompt))
