"""Checkpoints that must be refused, with the words of each refusal."""

from safetensors.torch import load_file, save_file

from tests.support import tiny

BROKEN = {
    "missing": "There is no folder",
    "no weights": "has no .safetensors",
    "cut short": "not a whole checkpoint",
    "partial": "lacks 20 of the model's tensors",
    "wrong shape": "has the shape",
    "one missing": "lacks 1 of the model's tensors: model.norm.weight",
    "a NaN": r"up_proj\.weight has a NaN",
    "wrong names": "has no tensor 'module.",
}


def broken_checkpoint(kind, folder):
    if kind == "missing":
        return folder
    tiny.make_model(3, hidden_size=32 if kind == "wrong shape" else 64).save_pretrained(folder)
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    match kind:
        case "no weights":
            file.unlink()
        case "cut short":
            file.write_bytes(file.read_bytes()[:-100])
        case "partial":
            save_file({"lm_head.weight": tensors["lm_head.weight"]}, file)
        case "one missing":
            del tensors["model.norm.weight"]
            save_file(tensors, file)
        case "a NaN":
            tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] = float("nan")
            save_file(tensors, file)
        case "wrong names":
            save_file({f"module.{name}": tensor for name, tensor in tensors.items()}, file)
    return folder
