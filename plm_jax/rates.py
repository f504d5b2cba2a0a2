"""The rates that `optimizer.fit_rates` chooses. docs/training.md states the rule, and what it rests on."""

import math
from collections.abc import Container, Mapping

from plm_jax.settings import Config, OptimizerSettings

_KEYS = "lr", "muon_scale", "muon_decay"
_WIDTH, _STEP_TOKENS, _SCALE = 256, 2048, 6  # where Muon's best multiple of Adam's rate was found
_DECAY = 33.3  # with it, Muon's matrices lose 0.1 / sqrt(steps) of themselves in a step at the peak
_FEWEST_STEPS = 700  # shorter runs share one decay, and so one compiled program


def with_fitted_rates(config: Config, typed: Container[str], steps: int, width: int) -> Config:
    rates, widening = config.optimizer, math.sqrt(max(1, width / _WIDTH))
    scale = _SCALE * math.sqrt(min(4, max(1, config.batch_size * config.seq_len / _STEP_TOKENS)))
    fitted = {
        "lr": rates.lr / widening,
        "muon_scale": min(rates.muon_scale, scale) * widening,  # an objective may need less
        "muon_decay": _DECAY / (scale * math.sqrt(max(steps, _FEWEST_STEPS))),
    }
    return _with(config, typed, {key: float(f"{value:.2g}") for key, value in fitted.items()})


def with_rates_of(earlier: OptimizerSettings, config: Config, typed: Container[str]) -> Config:
    """A run that goes on keeps the rates that it has, however long it grows."""
    return _with(config, typed, {key: getattr(earlier, key) for key in _KEYS})


def _with(config: Config, typed: Container[str], rates: Mapping[str, float]) -> Config:
    if not config.optimizer.fit_rates:
        return config
    changes = {key: value for key, value in rates.items() if f"optimizer.{key}" not in typed} | {"fit_rates": False}
    return config.model_copy(update={"optimizer": config.optimizer.model_copy(update=changes)})
