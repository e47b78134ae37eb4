"""The conversion and the loss of miles-rl 0.0.2, which knows only rows, count a sample of several sequences once."""

import sys

from tests.miles.weighing import ONE_STEP, by_sample, by_token, check_weights


def test_a_sample_counts_once_on_any_number_of_ranks(tiny_model):
    whole = by_sample(range(6))
    cases = [
        (ONE_STEP, whole),
        (ONE_STEP | {"actor_num_gpus_per_node": 4, "global_batch_size": 2}, whole),
        (ONE_STEP | {"actor_num_gpus_per_node": 2, "use_dynamic_batch_size": False, "micro_batch_size": 4}, whole),
        (ONE_STEP | {"train_backend": "fsdp", "actor_num_gpus_per_node": 3, "advantage_estimator": "gspo"}, whole),
        (ONE_STEP | {"train_backend": "fsdp", "calculate_per_token_loss": True}, by_token()),
    ]
    check_weights(sys.executable, None, "miles-rl", tiny_model, cases)
