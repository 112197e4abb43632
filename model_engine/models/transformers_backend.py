"""Any other decoder, through transformers' own code with Baton's paged attention in place of its own.

To transformers a step is one sequence, with no cache and no mask. That is right only if tokens meet nowhere but in
attention, and attention does nothing that its arguments do not tell. So a trial at start-up checks both.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.utils import logging

from model_engine.kernels.interface import Kernels
from model_engine.kv_cache.spec import PagedKV
from model_engine.loading.checkpoint import Weights, WeightSource
from model_engine.models.config import ModelShape
from model_engine.runners.batch import Batch
from serving_core.errors import SetupError

_HARMLESS = ("position_ids", "cache_position", "use_cache", "is_causal", "output_router_logits", "return_dict")
_TRIAL = [7, 3, 9, 4, 1, 8, 2, 6, 5, 0, 3, 7]
_TRIAL_WINDOW = 4
_TOLERANCE = {torch.float32: 1e-3}  # of the logits' size; in 16 bits, a tenth

Attend = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]  # on [rows, heads, head_dim]; the last is the window


class TransformersModel:
    def __init__(
        self,
        config: Any,
        outline: ModelShape,
        weights: WeightSource,
        kernels: Kernels[Any],
        batch: Batch,
        cache: PagedKV,
        positions: int,
    ) -> None:
        self._outline, self._kernels, self._batch, self._cache = outline, kernels, batch, cache
        unturned = torch.tensor([1.0, 0.0], device=kernels.device).repeat_interleave(outline.head_dim // 2)
        self._no_rope = unturned.repeat(positions, 1)
        self._layer = 0  # that attends next
        self._has_windows = False  # a config may name one that the code ignores
        self._attend: Attend = self._paged
        self._output: Any = None  # the decoder's
        self._logits = torch.empty(0)
        with _refusing(outline):
            self._model = _load(config, weights, kernels)
            self._try_out()

    def forward(self, rows: int, wanted: int | None = None) -> None:
        self._run(self._batch.token_ids[:rows], self._batch.positions[:rows], self._paged)

    def logits(self, samples: int) -> Tensor:
        self._logits = self._head(self._batch.sample_rows[:samples])
        return self._logits

    def last_logits(self, samples: int) -> Tensor:
        return self._logits[:samples]

    @torch.no_grad()
    def _run(self, ids: Tensor, positions: Tensor, attend: Attend) -> None:
        self._layer, self._attend = 0, attend
        inputs = {"input_ids": ids[None].long(), "position_ids": positions[None].long(), "use_cache": False}
        self._output = self._model.get_decoder()(**inputs)

    @torch.no_grad()
    def _head(self, rows: Tensor) -> Tensor:
        """The whole model is run on the decoder's last output, as some scale or cap their logits."""
        decoder, hidden = self._model.get_decoder(), self._output.last_hidden_state[:, rows.long()]
        decoder.forward = lambda *arguments, **options: dataclasses.replace(self._output, last_hidden_state=hidden)
        try:
            logits: Tensor = self._model(input_ids=torch.zeros_like(rows[None]).long(), use_cache=False).logits
        finally:
            del decoder.forward
        return logits[0].contiguous()

    def _attention(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        outline, others = self._outline, others | {"attention_mask": attention_mask}
        for name, given in others.items():
            if name not in _HARMLESS and (isinstance(given, Tensor) or given):
                raise SetupError(f"its attention takes {name!r}, which Baton does not implement")
        if not getattr(module, "is_causal", True):
            raise SetupError("its attention is not causal")
        q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
        shapes = [(outline.heads, outline.head_dim), *[(outline.kv_heads, outline.head_dim)] * 2]
        if [part.shape[1:] for part in (q, k, v)] != shapes or outline.head_dim % 2 or self._layer >= outline.layers:
            raise SetupError(f"its heads are {[list(part.shape[1:]) for part in (q, k, v)]}, as in latent attention")
        if scaling is not None:
            q = q * (scaling * outline.head_dim**0.5)
        attended = self._attend(
            q, k, v, (sliding_window or outline.windows[self._layer]) if self._has_windows else None
        )
        self._layer += 1
        return attended.view(1, *q.shape), None

    def _paged(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        qkv = torch.cat([q, k, v], dim=1).flatten(1).to(self._kernels.dtype)
        out = qkv.new_zeros(len(q), q.shape[1] * q.shape[2])
        self._kernels.rope_and_store(qkv, self._no_rope, self._batch, self._cache, self._layer)
        self._kernels.attend(qkv, self._batch, self._cache, self._layer, out, window)
        return out

    def _try_out(self) -> None:
        """Its own logits for a short prompt, against ours for that prompt shuffled into another."""
        model, device, count = self._model, self._kernels.device, len(_TRIAL)
        prompt = torch.tensor(_TRIAL, device=device)
        with torch.no_grad():
            expected = whole = model(input_ids=prompt[None], use_cache=False).logits[0].float()
            if window := getattr(model.config, "sliding_window", None):  # its masks go by the config, at each call
                model.config.sliding_window = _TRIAL_WINDOW
                expected = model(input_ids=prompt[None], use_cache=False).logits[0].float()
                model.config.sliding_window = window
        self._has_windows = window == _TRIAL_WINDOW or not torch.equal(expected, whole)
        if not model._supports_attention_backend:
            raise SetupError("its code has an attention of its own, which cannot be replaced")
        AttentionInterface.register(name := f"baton_{id(self)}", self._attention)
        model.set_attn_implementation(name)
        rows = torch.arange(2 * count, device=device)
        positions, seq_index = rows // 2, rows % 2

        def dense(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
            behind = positions[:, None] - positions
            visible = (
                (seq_index[:, None] == seq_index) & (behind >= 0) & (behind < (_TRIAL_WINDOW if window else count))
            )
            q, k, v = (part.transpose(0, 1) for part in (q, k.to(q.dtype), v))
            return (
                functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(0, 1).contiguous()
            )

        self._run(torch.stack([prompt.flip(0), prompt], dim=1).flatten(), positions, dense)
        if self._layer != self._outline.layers:
            raise SetupError(f"only {self._layer} of its {self._outline.layers} layers have attention")
        error = (self._head(rows[1::2]).float() - expected).norm() / expected.norm()
        if not error <= _TOLERANCE.get(self._kernels.dtype, 0.1):
            raise SetupError("its tokens also meet outside attention, as in a recurrent layer or by a special mask")


def _load(config: Any, weights: WeightSource, kernels: Kernels[Any]) -> Any:
    logging.disable_progress_bar()
    options = {"dtype": kernels.dtype, "attn_implementation": "eager", "trust_remote_code": False}
    if not isinstance(weights, Weights):
        torch.manual_seed(0)  # the same in every worker
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), **options).to(kernels.device).eval()
    model, loading = AutoModelForCausalLM.from_pretrained(
        weights.folder, use_safetensors=True, output_loading_info=True, **options
    )
    if missing := sorted(loading["missing_keys"]):
        raise SetupError(f"its checkpoint has no tensor {missing[0]}")
    return model.to(kernels.device).eval()


@contextlib.contextmanager
def _refusing(outline: ModelShape) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # another's code can raise anything
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise SetupError(f"Cannot run this {outline.model_type!r} model: {reason}.") from error
