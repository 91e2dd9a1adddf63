"""A words tier must not hide off-topic states from the guard."""

import csv
import json
from statistics import fmean

import numpy as np
import pandas
import pytest

from branchwise import Decider
from branchwise_pipelines.optimize import search, trials
from branchwise_pipelines.optimize.probes import OffTopicProbes, draw_probes
from commands import branchwise
from pages import ROOT

DATA = ROOT.parent / "shared/data"


def test_probes_are_as_long_as_the_training_rows_and_within_the_limit():
    short, long = draw_probes([5], 32_768), draw_probes([200], 32_768)
    assert len(set(short)) == len(long) == 240
    assert max(map(len, short)) < 80 and all(160 < len(probe) < 240 for probe in long)
    assert max(map(len, draw_probes([200], 64))) == 64


@pytest.mark.parametrize("seed", range(20))
def test_thresholds_are_raised_only_when_too_many_probes_are_missed(seed):
    rng = np.random.default_rng(seed)
    tops = rng.uniform(0.5, 1, (rng.integers(60), 2)).round(2).astype(np.float32)
    thresholds = rng.uniform(0.5, 0.9, 2)
    floor = OffTopicProbes(tops, 240).find_floor(list(thresholds))
    before, after = ((tops >= np.maximum(thresholds, lowest)).all(1).sum() for lowest in (0, floor))
    assert after <= 1 if before > 7 else after == before


@pytest.mark.slow
@pytest.mark.skipif(not DATA.is_dir(), reason="the data is in ../shared, which is not here")
def test_a_spam_filters_words_leave_the_guard_its_catch(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "records_a_second", lambda engine, records: 1)
    monkeypatch.setattr(search, "suited_precisions", lambda: ["fp32"])
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(branchwise("init", DATA / "sms_spam/train.tsv").stdout)
    run = json.loads(branchwise("run", recipe, "name=spam", "--json").stdout)
    optimised = search.optimize(run["checkpoint"], run["dataset"], 0.5, [6], 0).model
    parent, worded = Decider.load(run["checkpoint"]), Decider.load(optimised)

    own = pandas.read_csv(DATA / "sms_spam/test.tsv", sep="\t", header=None, quoting=csv.QUOTE_NONE)[1]
    assert fmean(not each["usage"]["input_tokens"] for each in worded.decide_many(own.tolist())) > 0.2
    for name, column in (("goemotions", "text"), ("banking77", "text"), ("smart_home", "command")):
        texts = pandas.read_csv(DATA / name / "test.csv")[column].sample(500, random_state=0).tolist()
        before, after = (
            fmean("x_warnings" in each for each in model.decide_many(texts)) for model in (parent, worded)
        )
        print(name, before, after)
        assert before > 0.1 and after >= before - 0.03
