import transformers

from rollout_service.config.loading import load_config
from rollout_service.model.dialogue import Dialogue
from rollout_service.model.files import inspect_model
from tests.support.services import ROOT


def test_an_episode_follows_the_real_chat_template():
    config = load_config(ROOT / "configs/tools.yaml")
    dialogue, source = Dialogue(config, inspect_model(config.model)), config.prompts[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model)
    chat = [{"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", "Yo"), ("user", "Go"))]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    for ending in ([], [tokenizer.eos_token_id]):  # a turn that was cut off, and one that ended by itself
        turn = tokenizer.encode("Yo") + ending
        between = dialogue.continuation("Go", source, last_token=turn[-1], calls=[], tools=[])
        ids = [*dialogue.opening("Hi", source, []), *turn, *between]
        assert tokenizer.decode(ids) == expected
