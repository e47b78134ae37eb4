"""The agents of the benchmark: one loop, on the openai SDK's two clients."""

import openai

CLIENT = openai.OpenAI(api_key="unset")
ASYNC_CLIENT = openai.AsyncOpenAI(api_key="unset")
RESULT = {"role": "user", "content": "x" * 200}


def forked(base_url, api_key, metadata):
    client, messages = CLIENT.with_options(base_url=base_url, api_key=api_key), [RESULT]
    for _ in range(metadata["turns"]):
        text = client.chat.completions.create(model="any", messages=messages).choices[0].message.content
        messages += [{"role": "assistant", "content": text}, RESULT]
    return 1


async def shared(base_url, api_key, metadata):
    client, messages = ASYNC_CLIENT.with_options(base_url=base_url, api_key=api_key), [RESULT]
    for _ in range(metadata["turns"]):
        text = (await client.chat.completions.create(model="any", messages=messages)).choices[0].message.content
        messages += [{"role": "assistant", "content": text}, RESULT]
    return 1
