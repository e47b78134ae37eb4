"""Checkpoints that must be refused, with the words of each refusal."""

from safetensors.torch import load_file, save_file

from tests.support import tiny

BROKEN = {
    "missing": "There is no folder",
    "no weights": "has no .safetensors",
    "cut short": "not a whole checkpoint",
    "partial": "lacks 20 of the model's tensors",
    "wrong shape": "has the shape",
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
        case "wrong names":
            save_file({f"module.{name}": tensor for name, tensor in tensors.items()}, file)
    return folder
