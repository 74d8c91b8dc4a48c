"""The language-model head, applied in tiles so that full logits never exist."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the head."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: object) -> "LogitTransform":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def apply_(self, logits: torch.Tensor) -> torch.Tensor:
        if self.scale != 1.0:
            logits.mul_(self.scale)
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def slope(self, transformed: torch.Tensor) -> torch.Tensor | float:
        return self.scale * (1 - (transformed / self.softcap) ** 2) if self.softcap else self.scale


class _Tiles:
    """Walks over the rows of `hidden`, reusing its buffers: fresh pages cost more than the softmax."""

    def __init__(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        transform: LogitTransform,
        keeps_logits: bool = True,
    ) -> None:
        self.hidden, self.transform = hidden, transform
        self.weight, self.bias = weight.to(hidden.dtype), bias
        self.height = min(len(hidden), 256 if hidden.device.type == "cpu" else 1024)
        logits = hidden.new_empty(self.height, len(weight))
        self.buffers = logits, torch.empty_like(logits) if keeps_logits else logits

    def __iter__(self) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        for start in range(0, len(self.hidden), self.height):
            rows = slice(start, start + self.height)
            logits, log_probs = (buffer[: len(self.hidden[rows])] for buffer in self.buffers)
            torch.mm(self.hidden[rows], self.weight.T, out=logits)
            if self.bias is not None:
                logits += self.bias
            torch.log_softmax(self.transform.apply_(logits), -1, out=log_probs)
            yield rows, logits, log_probs

    def probabilities_(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Overwrite the logits with probabilities. Also returns the transform's slope at those logits."""
        slope = self.transform.slope(logits)
        return torch.softmax(logits, -1, out=logits), slope


def _loss_gradient_(
    probs: torch.Tensor, slope: torch.Tensor | float, targets: torch.Tensor, chosen: torch.Tensor
) -> torch.Tensor:
    """Overwrite probabilities with d(loss)/d(logits). expm1 keeps p - 1 precise where p is nearly 1."""
    probs[torch.arange(len(targets), device=probs.device), targets] = chosen.expm1().to(probs.dtype)
    return probs if isinstance(slope, float) and slope == 1.0 else probs.mul_(slope)


def losses_of_(log_probs: torch.Tensor, targets: torch.Tensor, with_entropy: bool) -> torch.Tensor:
    """Each row's loss, above the entropy of its prediction or else zero, in fp32. It may overwrite `log_probs`."""
    losses = -log_probs.gather(1, targets[:, None])[:, 0].float()
    entropy = -log_probs.mul_(log_probs.exp()).sum(-1).float() if with_entropy else torch.zeros_like(losses)
    return torch.stack([losses, entropy])


def token_losses(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    transform: LogitTransform,
    with_entropy: bool,
) -> torch.Tensor:
    """`losses_of_` the head's predictions, with no gradient."""
    tiles = _Tiles(hidden, weight, bias, transform, keeps_logits=False)
    return torch.cat([losses_of_(log_probs, targets[rows], with_entropy) for rows, _, log_probs in tiles], dim=1)


class TrainingHead(torch.autograd.Function):
    """Differentiable target log-probabilities, with the entropy and accuracy that TRL logs."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        transform: LogitTransform,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        chosen, entropy, best = hidden.new_empty(3, len(hidden), dtype=torch.float32).unbind()
        # A frozen head's gradient is known up to a factor for each row, so backward need not redo the logits.
        direction = None if any(ctx.needs_input_grad[1:3]) else torch.empty_like(hidden)
        tiles = _Tiles(hidden, weight, bias, transform)
        for rows, logits, log_probs in tiles:
            chosen[rows] = log_probs.gather(1, targets[rows, None])[:, 0]
            best[rows] = log_probs.amax(-1)
            probs, slope = tiles.probabilities_(logits)
            entropy[rows] = -log_probs.mul_(probs).sum(-1)
            if direction is not None:
                torch.mm(_loss_gradient_(probs, slope, targets[rows], chosen[rows]), tiles.weight, out=direction[rows])
        ctx.transform = transform
        ctx.save_for_backward(direction, hidden, weight, bias, targets, chosen)
        entropy, is_best = entropy.clone(), chosen >= best
        ctx.mark_non_differentiable(entropy, is_best)
        return chosen.clone(), entropy, is_best

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple:
        direction, hidden, weight, bias, targets, chosen = ctx.saved_tensors
        factor = -grads[0][:, None]
        if direction is not None:
            return (direction * factor).to(hidden.dtype), None, None, None, None
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        bias_grad = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        tiles = _Tiles(hidden, weight, bias, ctx.transform)
        for rows, logits, _ in tiles:
            gradient = _loss_gradient_(*tiles.probabilities_(logits), targets[rows], chosen[rows]).mul_(factor[rows])
            torch.mm(gradient, tiles.weight, out=hidden_grad[rows])
            weight_grad += gradient.T @ hidden[rows]
            if bias_grad is not None:
                bias_grad += gradient.sum(0)
        return hidden_grad, weight_grad, bias_grad, None, None
