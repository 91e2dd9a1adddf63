import pytest
import torch

from answers import predicted
from branchwise.lifecycle.fit import warn_if_doubtful
from branchwise.quality.calibration import fit
from branchwise.quality.question_fit import MAX_TEMPERATURE, MIN_TEMPERATURE


def answers(kind, count, factor, rows, seed=0):
    """Labels are drawn from honest probabilities, and the logits are then scaled."""
    generator = torch.Generator().manual_seed(seed + count)
    honest = 2 * torch.randn(rows, count, generator=generator)
    labels = torch.multinomial(honest.softmax(-1), 1, generator=generator)[:, 0].tolist()
    return [predicted(kind, factor * row, labels[n], f"{kind} {count} {n}") for n, row in enumerate(honest)]


@pytest.mark.parametrize("factor", [0.4, 1.0, 2.5])
def test_logits_scaled_by_a_factor_give_that_temperature(factor):
    torch.manual_seed(0)
    honest = [torch.randn(2 + number % 5) for number in range(200)]
    fitted = fit(
        [predicted("choice", row * factor, 0, str(n), row.softmax(-1)) for n, row in enumerate(honest)]
    )
    assert (fitted.temperature, fitted.finer) == (pytest.approx(factor, rel=1e-4), {})


def test_a_type_and_an_option_count_that_differ_get_their_own_temperatures():
    fitted = fit([*answers("noul", 2, 1, 800), *answers("choice", 3, 2, 800), *answers("choice", 8, 4, 800)])
    found = [fitted.get_temperature(*cell) for cell in (("noul", 2), ("choice", 3), ("choice", 8))]
    assert found == pytest.approx([1, 2, 4], rel=0.15)
    assert fitted.get_temperature("choice", 5) == fitted.finer.get("choice", fitted.temperature)
    assert fitted.get_temperature("score", 5) == fitted.temperature


def test_noise_alone_seldom_earns_a_finer_temperature():
    cells = [("noul", 2), ("score", 4), ("choice", 3), ("choice", 6)]
    fits = (fit([p for cell in cells for p in answers(*cell, 1.5, 100, 10 * seed)]) for seed in range(6))
    assert sum(len(fitted.finer) for fitted in fits) <= 1


def test_a_small_cell_is_shrunk_and_a_tiny_one_ignored():
    rest, odd = answers("choice", 4, 1, 1000), answers("score", 4, 6, 60)
    fitted = fit([*rest, *odd])
    assert fitted.temperature < fitted.finer["score"] < 0.7 * fit(odd).temperature
    assert "score" not in fit([*rest, *odd[:10]]).finer


def test_every_temperature_is_bounded(caplog):
    right = [predicted("noul", [0.0, 0.1], 1, f"right {n}") for n in range(3000)]
    wrong = [predicted("score", [0.0, 1], 0, f"wrong {n}") for n in range(99)]
    assert fit(right).temperature == pytest.approx(MIN_TEMPERATURE, rel=1e-4)
    finer = fit([*right, *wrong]).finer
    assert finer and all(MIN_TEMPERATURE <= own <= MAX_TEMPERATURE for own in finer.values())
    assert fit([predicted("choice", [3.0], 0)]).temperature == 1
    warn_if_doubtful(fit(wrong))
    assert "only 99 questions" in caplog.text
    assert "stopped at its bound, 8.00: on these records the model's confidence says little" in caplog.text
    assert "too few mistakes" not in caplog.text
    warn_if_doubtful(fit(right))
    assert "stopped at its bound, 0.25: these records show too few mistakes" in caplog.text
