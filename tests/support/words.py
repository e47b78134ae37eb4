"""The tiny model's vocabulary, apart from it so that the fake engine needs no torch."""

WORDS = ["<unk>", "<s>", "</s>", "system", "user", "assistant", "think", *(f"w{index}" for index in range(1017))]
BOS, EOS, FIRST_WORD, CONTEXT = 1, 2, 7, 1024
