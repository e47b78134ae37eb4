"""Batched decoding with transformers. Log-probs are after temperature, and before top-p and top-k."""

import inspect
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from rollout_service.engines.embedded.lora import LoraLayers, LoraWeights
from rollout_service.engines.embedded.server import Generation, Json, Token
from rollout_service.images.files import prepare
from rollout_service.images.sources import embedded_bytes
from rollout_service.images.tensors import pixel_inputs, token_inputs
from rollout_service.images.vision import BadImage, Vision, vision_of
from rollout_service.model.files import context_of
from rollout_service.protocol import Rendezvous
from rollout_service.weights.send.process_group import ProcessGroup

SCORED_AT_ONCE = 1024  # tokens. The logits of 32,000 would take 19 GB
_Context = tuple[tuple[int, ...], tuple[bytes, ...]]  # a sequence's ids, and its images


class TransformersModel:
    """The server's `Model`. Its one KV cache has a row for each running request, padded on the left."""

    def __init__(self, *, path: str, device: str, dtype: str, slots: int) -> None:
        self._device = device
        self._dtype = "float32" if dtype == "auto" and device == "cpu" else dtype
        self._vision, self._why_no_images = vision_of(Path(path))
        loader = AutoModelForImageTextToText if self._vision else AutoModelForCausalLM
        self._model = loader.from_pretrained(path, dtype=self._dtype).eval()
        # transformers leaves the weights mapped to their file, so they would change or vanish with it.
        for tensor in (*self._model.parameters(), *self._model.buffers()):
            tensor.data = tensor.data.to(device, copy=True)
        self._lora = LoraLayers(self._model)
        self._unconverted: dict[str, torch.Tensor] = {}  # received under names that the model does not have in memory
        self._tokenizer = AutoTokenizer.from_pretrained(path)
        ends = self._model.generation_config.eos_token_id
        self.end_ids = {*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id} - {None}
        self.vocabulary = self._model.get_input_embeddings().num_embeddings
        context = context_of(self._model.config.to_dict()) or 2**20
        memory = {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
        self.settings: Json = {"device": device, "max_running_requests": slots, "max_req_input_len": context, **memory}
        self._group: ProcessGroup | None = None
        renamed = "cache" in inspect.signature(self._model.forward).parameters  # during transformers 5
        self._cache_name = "cache" if renamed else "past_key_values"
        self.forget_cache()

    def forget_cache(self) -> None:
        self._rows: dict[Generation, int] = {}
        self._cache: Any = None
        self._mask = torch.empty(0)
        self._positions = torch.empty(0)  # of each row's last token

    def decode(self, ids: list[int], special: bool = False) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=not special))

    def expand(self, ids: list[int], image_data: list[str]) -> tuple[list[int], tuple[bytes, ...]]:
        if not self._vision:
            raise BadImage(self._why_no_images)
        images = [prepare(embedded_bytes(url), self._vision, None) for url in image_data]
        expanded = self._vision.expanded(np.array(ids, np.int32), [image.tokens for image in images])
        return expanded.tolist(), tuple(image.png for image in images)

    @torch.no_grad()
    def step(self, generations: list[Generation]) -> list[Token]:
        cached = all(generation in self._rows for generation in generations)
        logits = self._decode_step(generations) if cached else self._prefill(generations)
        self._rows = {generation: row for row, generation in enumerate(generations)}
        return [_sample(row, generation) for row, generation in zip(logits.float(), generations, strict=True)]

    @torch.no_grad()
    def score(self, ids: list[int], start: int, images: tuple[bytes, ...] = ()) -> list[float]:
        """Returns the log-probs of the tokens from `start` on, at temperature 1. It leaves the KV cache alone."""
        self._lora.use([None], self._device)
        tokens = torch.tensor(ids, device=self._device)
        cache = None
        logprobs: list[float] = []
        at_once = len(ids) if images else SCORED_AT_ONCE  # an image's tokens cannot be parted
        further = (
            _image_inputs([(tuple(ids[:-1]), images)], self._vision, self._device) if images and self._vision else {}
        )
        for first in range(0, len(ids) - 1, at_once):
            end = min(first + at_once, len(ids) - 1)
            targets = tokens[max(first + 1, start) : end + 1]
            options = {self._cache_name: cache, "use_cache": True, "logits_to_keep": max(len(targets), 1)}
            output = self._model(input_ids=tokens[None, first:end], **options, **further)
            cache = getattr(output, self._cache_name)
            logprobs += output.logits[0].float().log_softmax(-1)[range(len(targets)), targets].tolist()
        return logprobs

    def load(self, path: str) -> None:
        options = {"dtype": self._dtype, "output_loading_info": True}
        if self._vision:  # the folder may have only the language model
            self._take(*type(self._model).from_pretrained(path, config=self._model.config, **options))
        else:
            self._take(*AutoModelForCausalLM.from_pretrained(path, **options))

    def read_adapter(self, path: str) -> LoraWeights:
        return self._lora.read(path, device=self._device, dtype=self._model.dtype)

    def join(self, request: Json) -> None:
        rendezvous = Rendezvous(
            name=request["group_name"],
            address=request["master_address"],
            port=request["master_port"],
            backend=request["backend"],
        )
        self._group = ProcessGroup.join(rendezvous, request["rank_offset"], request["world_size"])

    def receive(self, request: Json) -> None:
        assert self._group, "no process group was joined"
        parameters = self._model.state_dict()
        device = "cuda" if self._group.backend == "nccl" else "cpu"
        specs = zip(request["shapes"], request["dtypes"], strict=True)
        tensors = [torch.empty(shape, dtype=getattr(torch, dtype), device=device) for shape, dtype in specs]
        self._group.broadcast(tensors)
        for name, tensor in zip(request["names"], tensors, strict=True):
            if name in parameters and parameters[name].shape == tensor.shape:
                parameters[name].copy_(tensor)
            else:
                self._unconverted[name] = tensor.cpu()

    def end_update(self) -> None:
        """Loads the received tensors that transformers must convert first, such as a MoE model's unfused experts."""
        tensors = self._unconverted
        self._unconverted = {}
        if tensors:
            options = {"config": self._model.config, "dtype": self._model.dtype, "output_loading_info": True}
            self._take(*type(self._model).from_pretrained(None, state_dict=tensors, **options))

    def release_memory(self, released: bool) -> None:
        self.forget_cache()
        self._model.to("cpu" if released else self._device)
        torch.cuda.empty_cache()

    def _take(self, loaded: Any, report: Json) -> None:
        """Copies a loaded model's weights into ours, which keeps any that the update leaves out."""
        given = {name: tensor for name, tensor in loaded.state_dict().items() if name not in report["missing_keys"]}
        self._model.load_state_dict(given, strict=False)

    def _prefill(self, generations: list[Generation]) -> torch.Tensor:
        """Rebuilds the cache, and returns each request's next logits. Requests with equal tokens share one pass."""
        self.forget_cache()
        keys = [(each.adapter, (*each.prompt, *each.output), each.images) for each in generations]
        distinct = {key: row for row, key in enumerate(dict.fromkeys(keys))}
        contexts = [context for _, context, _ in distinct]
        self._lora.use([adapter for adapter, _, _ in distinct], self._device)
        width = max(map(len, contexts))
        ids = torch.tensor([(0,) * (width - len(context)) + context for context in contexts], device=self._device)
        lengths = torch.tensor([len(context) for context in contexts], device=self._device)
        self._mask = (torch.arange(width, device=self._device) >= width - lengths[:, None]).long()
        inputs = {"position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)}
        if self._vision:
            inputs = _image_inputs([key[1:] for key in distinct], self._vision, self._device)
        logits = self._forward(ids, inputs)
        return logits[self._select([distinct[key] for key in keys])]

    def _decode_step(self, generations: list[Generation]) -> torch.Tensor:
        if len(generations) < len(self._rows):
            self._select([self._rows[generation] for generation in generations])
        self._lora.use([generation.adapter for generation in generations], self._device)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        ids = torch.tensor([[generation.tokens[-1].id] for generation in generations], device=self._device)
        return self._forward(ids, {"position_ids": self._positions + 1})

    def _select(self, rows: list[int]) -> torch.Tensor:
        index = torch.tensor(rows, device=self._device)
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]
        self._positions = self._positions[..., index, :]
        return index

    def _forward(self, ids: torch.Tensor, further: dict[str, torch.Tensor]) -> torch.Tensor:
        self._positions = further["position_ids"][..., -1:]
        inputs = {"input_ids": ids, "attention_mask": self._mask, **further}
        output = self._model(**inputs, **{self._cache_name: self._cache}, use_cache=True, logits_to_keep=1)
        self._cache = getattr(output, self._cache_name)
        logits: torch.Tensor = output.logits[:, -1]
        return logits


def _image_inputs(contexts: list[_Context], vision: Vision, device: str) -> dict[str, Any]:
    """Returns the pixels and positions for a prefill of rows that are padded on the left."""
    positions = np.zeros((4, len(contexts), max(len(ids) for ids, _ in contexts)), np.int64)
    for row, (ids, images) in enumerate(contexts):
        positions[:, row, -len(ids) :] = token_inputs(np.array(ids), images, vision)["position_ids"].T
    pixels = pixel_inputs([image for _, images in contexts for image in images], vision)
    return {name: torch.from_numpy(array).to(device) for name, array in (pixels | {"position_ids": positions}).items()}


def _sample(logits: torch.Tensor, generation: Generation) -> Token:
    logprobs = torch.log_softmax(logits / (generation.temperature or 1.0), -1)
    if not generation.temperature:
        return Token(int(logprobs.argmax()), float(logprobs.max()), 0.0)
    kept = truncated(logprobs, generation.top_p, generation.top_k)
    # The draw depends on seed and position alone, so batching and interruptions do not change it.
    draw = random.Random(generation.sampling_seed << 32 | generation.length).random()
    cumulative = kept.exp().double().cumsum(0)
    token = min(int(torch.searchsorted(cumulative, draw * cumulative[-1], right=True)), len(logits) - 1)
    return Token(token, float(logprobs[token]), float(kept[token]))


def truncated(logprobs: torch.Tensor, top_p: float, top_k: int | None) -> torch.Tensor:
    """Returns the renormalized log-probs to sample from. As in SGLang, top-k and top-p both cut the uncut ones."""
    limit = top_k if top_k and top_k > 0 else None
    if top_p >= 1 and not limit:
        return logprobs
    values, order = logprobs.topk(min(limit or logprobs.shape[-1], logprobs.shape[-1]))
    before = values.exp().cumsum(-1) - values.exp()
    values = values.masked_fill(before > top_p, -torch.inf)
    return torch.full_like(logprobs, -torch.inf).scatter(-1, order, values.log_softmax(-1))
