"""The rates that `optimizer.fit_rates` chooses. docs/training.md states the rule, and what it rests on."""

import math
from collections.abc import Container

from plm_jax.settings import Config, OptimizerSettings

_WIDTH, _STEP_TOKENS, _SCALE = 256, 2048, 6  # where Muon's best multiple of Adam's rate was found
_DECAY = 33.3  # with it, Muon's matrices lose 0.1 / sqrt(steps) of themselves in a step at the peak
_FEWEST_STEPS = 700  # shorter runs share one decay, and so one compiled program


def with_fitted_rates(config: Config, typed: Container[str], steps: int, width: int) -> Config:
    rates = config.optimizer
    if not rates.fit_rates:
        return config
    widening = 1 if "optimizer.lr" in typed else math.sqrt(max(1, width / _WIDTH))
    scale = _SCALE * math.sqrt(min(4, max(1, config.batch_size * config.seq_len / _STEP_TOKENS)))
    fitted = {
        "lr": rates.lr / widening,
        "muon_scale": min(rates.muon_scale, scale) * widening,  # an objective may need less
        "muon_decay": _DECAY / (scale * math.sqrt(max(steps, _FEWEST_STEPS))),
    }
    return settled(config, **{k: float(f"{value:.2g}") for k, value in fitted.items() if f"optimizer.{k}" not in typed})


def going_on(config: Config, typed: Container[str], earlier: OptimizerSettings, width: int, *, is_own: bool) -> Config:
    """A run keeps its decay however long it grows, and a branch fits its own. Rates that were never fitted stay so."""
    if not config.optimizer.fit_rates or "optimizer.muon_decay" in typed:
        return with_fitted_rates(config, typed, 1, width)
    if not earlier.muon_decay:
        return settled(config)
    fitted = with_fitted_rates(config, typed, config.steps or 1, width)
    return fitted if config.steps and not is_own else settled(fitted, muon_decay=earlier.muon_decay)


def settled(config: Config, **rates: float) -> Config:
    """Nothing fits its rates again."""
    return config.with_optimizer(**rates, fit_rates=False)
