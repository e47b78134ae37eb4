"""The conversion and the loss of Miles 0.1.0 and of slime count a sample of several sequences once."""

from tests.miles.weighing import ONE_STEP, OUR_ADVANTAGES, by_sample, by_token, check_weights
from tests.support.vision_models import save_vision_model

WHOLE = by_sample(range(6))
HALVES = by_sample(range(3), range(3, 6))
PIPELINE = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
BY_ID = [
    ({}, WHOLE),
    ({"actor_num_gpus_per_node": 2, "micro_batch_size": 2}, WHOLE),
    ({"actor_num_gpus_per_node": 8, "tensor_model_parallel_size": 2, "global_batch_size": 3}, HALVES),
    ({"actor_num_gpus_per_node": 4, "use_dynamic_batch_size": True, "max_tokens_per_gpu": 1}, WHOLE),
    ({"actor_num_gpus_per_node": 4, "advantage_estimator": "gspo"} | PIPELINE, WHOLE),
]


def test_slime(python, slime, tiny_model):
    check_weights(python, slime, "slime", tiny_model, [(flags | OUR_ADVANTAGES, weights) for flags, weights in BY_ID])


def test_miles(python, miles, tiny_model, tmp_path):
    fsdp = ONE_STEP | {"train_backend": "fsdp"}
    by_rows = [
        (fsdp | {"actor_num_gpus_per_node": 4, "global_batch_size": 2}, WHOLE),
        (fsdp | {"calculate_per_token_loss": True}, by_token()),
        (ONE_STEP | {"actor_num_gpus_per_node": 4, "hf_checkpoint": str(save_vision_model(tmp_path))}, WHOLE),
    ]
    check_weights(python, miles, "miles", tiny_model, BY_ID + by_rows)
