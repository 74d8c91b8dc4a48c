"""Token losses from a model, by the fastest path that is right for it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Self, TypeVar

import numpy as np
import torch
from accelerate.utils.memory import should_reduce_batch_size
from transformers import PreTrainedModel

from srt.console import say
from srt.data.sample import Tokens, shared_length
from srt.distributed import Ranks
from srt.kernels.attention import IMPLEMENTATION, Layout
from srt.kernels.head import LogitTransform, losses_of_, token_losses
from srt.kernels.lora import compute_dtype, fused_lora, lora_layers
from srt.kernels.tree import Query, TokenTree
from srt.models import Model, causal_lm, evaluating, is_sharded, keep_4bit_trainable
from srt.patching import replaced
from srt.upstream import attending_with, is_partitioned, passes_sliding_window

T = TypeVar("T")
Losses = dict[Query, np.ndarray]
_Pass = Callable[[list[Query]], list[np.ndarray]]

_IDLE = Query.of((0,), (0,))
_PLAIN_PASS_TOKENS = 512  # the plain path builds full logits
_FULL_ROUNDING, _HALF_ROUNDING = 1e-4, 0.03
_LAST_BIT_OF_A_LOSS = 2**-4  # in bf16, for one of 8 to 16 nats


class Student:
    """A causal language model as it is now. Asking it changes no weight, mode or random state."""

    def __init__(
        self,
        model: Model,
        token_budget: int | None = None,
        ranks: Ranks = Ranks(),  # noqa: B008 (frozen)
        autocast: Callable[[], AbstractContextManager] = nullcontext,
    ) -> None:
        self.model, self.ranks, self.autocast = model, ranks, autocast
        self.language_model = causal_lm(model)
        self.config = self.language_model.config.get_text_config()
        self.transform = LogitTransform.of(self.config)
        self.device = self.language_model.device
        self.sharded = is_sharded(model)
        self.token_budget = token_budget or (2048 if self.device.type == "cpu" else 8192)
        self.tokens_forwarded = 0
        self.too_long: set[Query] = set()  # those that didn't fit in memory even alone. Their losses are NaN
        # Sharded adapters are gathered by hooks that the fused layer would skip.
        self._fusable = [] if self.sharded else lora_layers(model)
        keep_4bit_trainable(model)

    def losses(self, queries: Sequence[Query]) -> Losses:
        """Each query's token losses, in nats. With several ranks, all must ask the same; they share the work."""
        return {query: found[0] for query, found in self.predictions(queries, with_entropy=False).items()}

    def predictions(self, queries: Sequence[Query], with_entropy: bool = True) -> Losses:
        """For each query, its token losses above the entropies of the student's predictions."""
        if not queries:
            return {}
        with torch.no_grad(), evaluating(self.model), self.autocast():
            packs = self.packs
            passes = self._plan(queries, packs)
            run_pass = partial(self._packed_pass if packs else self._plain_pass, with_entropy=with_entropy)
            found: Losses = {}
            with self.packing() if packs else nullcontext():
                for batch in passes[self.ranks.index :: self.ranks.count]:
                    found |= self._run(batch, run_pass)
        for share in self.ranks.gather(found):
            found |= share
        return found

    def alone(self) -> Self:
        """The same student, for questions that only this rank asks."""
        student = copy.copy(self)
        student.ranks, student.packs = Ranks(), self.packs
        return student

    def keep_head_gathered(self) -> None:
        """TRL reads the head's weight without calling it. After a scoring pass, ZeRO-3 no longer notices that."""
        for parameter in self.language_model.get_output_embeddings().parameters():
            if is_partitioned(parameter):
                from deepspeed import zero

                zero.register_external_parameter(self.model, parameter)

    @cached_property
    def packs(self) -> bool:
        """Whether the packed path gives this model's own results. Decided by trying it."""
        with torch.no_grad(), evaluating(self.model), self.autocast():
            obstacle = self._unsupported_part() or self._failure_in_a_trial()
        if obstacle:
            say(f"Scoring takes the slower path, with padded batches: {obstacle}.")
        return not obstacle

    @cached_property
    def rounding(self) -> float:
        """About how far this model's arithmetic moves a mean loss."""
        with self.autocast():
            is_fp32 = compute_dtype(next(self.language_model.get_input_embeddings().parameters())) == torch.float32
        is_quantized = getattr(self.language_model, "is_quantized", False)
        return _FULL_ROUNDING if is_fp32 and not is_quantized else _HALF_ROUNDING

    @contextmanager
    def packing(self) -> Iterator[None]:
        """Inside, the model reads token trees and nothing else."""
        with attending_with(self.config, IMPLEMENTATION), fused_lora(self._fusable):
            yield

    def predict(self, tree: TokenTree, head_function: Callable[..., T]) -> T:
        """Run the backbone over a tree, and `head_function` on the positions that predict something."""
        layout = Layout(tree)
        hidden = self.language_model.base_model(
            input_ids=tree.ids[None], position_ids=tree.depth[None], use_cache=False, srt_layout=layout
        ).last_hidden_state[0]
        if layout.layers_served != self.config.num_hidden_layers:
            raise NotImplementedError("layers that mix tokens without attention")
        head = self.language_model.get_output_embeddings()

        def forward(states: torch.Tensor) -> T:
            states = states.to(head.weight.device, compute_dtype(head.weight))
            with torch.autocast(states.device.type, enabled=False):
                return head_function(states, head.weight, head.bias, tree.targets.to(states.device), self.transform)

        # Called as a module, so that FSDP and ZeRO-3 gather its weight.
        with replaced(head, forward=forward):
            return head(hidden[tree.sources.to(hidden.device)])

    def _unsupported_part(self) -> str | None:
        decoder = self.language_model.get_decoder()
        backbone = decoder if isinstance(decoder, PreTrainedModel) else self.language_model  # without a vision tower
        if others := set(getattr(self.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            return f"the model has {min(others)} layers"
        if not (backbone.is_backend_compatible() and passes_sliding_window(backbone)):
            return "the model's attention can't be replaced"
        if type(self.language_model.get_output_embeddings()).forward is not torch.nn.Linear.forward:
            return "the model's head isn't a plain linear layer"
        return None

    def _failure_in_a_trial(self) -> str | None:
        ids = tuple(np.random.default_rng(0).integers(self.config.vocab_size // 2, size=20).tolist())
        trial = [Query.of(ids[:4], ids[4:12]), Query.of(ids[:4], ids[12:]), Query.of(ids[11:12], ids[:8])]
        expected = np.concatenate(self._plain_pass(trial), axis=1)

        def error_of(run_pass: _Pass) -> float:
            return float(np.abs(np.concatenate(run_pass(trial), axis=1) - expected)[0].mean())

        try:
            with self.packing():
                error = error_of(self._packed_pass)
        except (RuntimeError, TypeError) as failure:
            if _is_out_of_memory(failure):
                raise
            return f"the packed path can't run this model ({failure})"
        tolerance = 8 * self.rounding
        if self.rounding == _HALF_ROUNDING:  # one model magnifies rounding a hundred times as much as another
            with self.language_model.get_input_embeddings().register_forward_hook(_nudge):
                noise = error_of(self._plain_pass)
            tolerance = min(tolerance, max(_LAST_BIT_OF_A_LOSS, self.rounding + 1.5 * noise))
        if error < tolerance:
            return None
        return f"the packed path is off by {error:.2g} nats a token, where rounding explains {tolerance:.2g}"

    def _plan(self, queries: Sequence[Query], packs: bool) -> list[list[Query]]:
        """Cut the queries into passes of about equal size, as many for each rank."""
        ordered = sorted(set(queries), key=lambda query: query.inputs if packs else (len(query.inputs), query))
        costs = []
        previous: Tokens = ()
        for query in ordered:
            costs.append(len(query.inputs) - (shared_length(previous, query.inputs) if packs else 0))
            previous = query.inputs
        total = sum(costs)
        budget = self.token_budget if packs else min(self.token_budget, _PLAIN_PASS_TOKENS)
        count = -(-total // (budget * self.ranks.count)) * self.ranks.count
        passes: list[list[Query]] = [[] for _ in range(count)]
        for query, end in zip(ordered, np.cumsum(costs), strict=True):
            passes[(end - 1) * count // total].append(query)
        self.tokens_forwarded += total + sum(
            len(batch[0].inputs) - costs[first]
            for batch, first in zip(passes, np.cumsum([0, *map(len, passes)]), strict=False)
            if batch
        )
        # Sharded ranks wait for one another in every layer, so none may skip a pass.
        return [batch or [_IDLE] for batch in passes] if self.sharded else passes

    def _run(self, batch: list[Query], run_pass: _Pass) -> Losses:
        if not batch:
            return {}
        can_split = len(batch) > 1 and not self.sharded
        try:
            found = dict(zip(batch, run_pass(batch), strict=True))
        except (RuntimeError, MemoryError) as error:
            if self.sharded or not _is_out_of_memory(error):
                raise
            if len(batch) == 1:
                say(f"A text of {len(batch[0].ids):,} tokens doesn't fit in memory, so its row gets no scores.")
                self.too_long.update(batch)
                return {batch[0]: np.full((2, len(batch[0].positions)), np.nan, dtype=np.float32)}
            found = {}
            say("Scoring ran out of memory, and goes on in smaller passes.")
            # Ranks must plan alike, so there each only splits the pass at hand. One long text isn't the budget's fault.
            if self.ranks.count == 1 and max(len(query.inputs) for query in batch) <= self.token_budget:
                self.token_budget = max(1, min(self.token_budget, sum(len(query.inputs) for query in batch)) // 2)
        # No mask stops a NaN, so the rows that shared a pass with one get another.
        again = [query for query in batch if can_split and not np.isfinite(found.get(query, np.nan)).all()]
        half = len(again) // 2
        return found | self._run(again[:half], run_pass) | self._run(again[half:], run_pass)

    def _packed_pass(self, batch: list[Query], with_entropy: bool = False) -> list[np.ndarray]:
        tree, head = TokenTree.build(batch, self.device), partial(token_losses, with_entropy=with_entropy)
        # The root module carries the hooks of FSDP, so the call goes through it.
        with replaced(self.language_model, forward=lambda *_, **__: self.predict(tree, head)):
            found = self.model(input_ids=tree.ids[None]).cpu().numpy()
        return [found[:, answer] for answer in tree.answers]

    def _plain_pass(self, batch: list[Query], with_entropy: bool = False) -> list[np.ndarray]:
        rows = [torch.tensor(query.inputs) for query in batch]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.device)
        mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        logits = self.model(input_ids=ids, attention_mask=mask.to(self.device), use_cache=False).logits
        found = []
        for query, row in zip(batch, logits, strict=True):
            positions = torch.from_numpy(query.positions)
            targets = torch.tensor(query.ids)[positions].to(row.device)
            tiles = zip(positions.split(_PLAIN_PASS_TOKENS), targets.split(_PLAIN_PASS_TOKENS), strict=True)
            parts = [losses_of_(row[at - 1].float().log_softmax(-1), wanted, with_entropy) for at, wanted in tiles]
            found.append(torch.cat(parts, dim=1).cpu().numpy())
        return found


def _nudge(_: object, __: object, embeddings: torch.Tensor) -> torch.Tensor:
    """Move each value by about its last bit in bf16, up and down in turn. What that changes is rounding noise."""
    signs = (-1) ** torch.arange(embeddings.shape[-1], device=embeddings.device)
    return embeddings * (1 + torch.finfo(torch.bfloat16).eps * signs).to(embeddings.dtype)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)
