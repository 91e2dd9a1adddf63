"""Making what a pass has trained fast, with the means of `models optimize`."""

from dataclasses import replace

import ray

from branchwise.formats.takeover import Takeover
from branchwise.lifecycle.encoded import KnownVectors
from branchwise.lifecycle.fit import FitData, fit_temperatures, fit_topics
from branchwise.lifecycle.policy import Policy
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.promote import Gate
from branchwise.lifecycle.records import cross_validated_records
from branchwise.lifecycle.results.versions import Verdict
from branchwise.loading.resolve import fetch_model
from branchwise.model.compute import suited_precisions
from branchwise.registry.versions import Registry, Version
from branchwise.storage.location import Location
from branchwise_pipelines.optimize import DEFAULT_MAX_LOSS
from branchwise_pipelines.optimize.search import optimize
from branchwise_pipelines.optimize.trials import count_layers
from branchwise_pipelines.optimize.words import FittedWords, WordsTrial
from branchwise_pipelines.train.driver.draft import Draft
from branchwise_pipelines.train.run_folder import Setup

# Of the answers that may differ from the teacher's, a student's words may cost this share.
SHARE_FOR_WORDS = 0.25


def speed_up_student(
    takeover: Takeover, draft: Draft, setup: Setup, vectors: KnownVectors, out: Location
) -> Draft:
    """Returns the draft in int8 and behind words, where those suit.

    Its thresholds are set afterwards, on its answers as they are served, so neither can break its promise.
    """
    faster = replace(draft, parts=[*draft.parts, out])
    if out.is_whole():
        return faster
    with draft.opened() as model, out.written() as folder:
        if "int8" in suited_precisions() and not ray.cluster_resources().get("GPU"):
            model = model.with_manifest(precision="int8")
        manifest = model.manifest
        predictor = LocalPredictor({model.uri: vectors})
        records = cross_validated_records(model, setup.fetch_dataset())
        data = FitData(predictor.predict_alone(model, records), predictor, (record for _, record in records))
        # Only to choose the words' thresholds. The stored fit must follow those, so this one is dropped.
        model = fit_topics(fit_temperatures(model, data), data)
        if fitted := FittedWords.fit(model, records):
            assert model.checkpoint
            fitted.write(model.checkpoint.folder)
            trial = WordsTrial(model.with_manifest(words=fitted.words.settings), data.predictions)
            if words := trial.set_thresholds(SHARE_FOR_WORDS * (1 - takeover.agreement), fitted.probes):
                fitted.write(folder)
                manifest = manifest.model_copy(update={"words": words})
        manifest.write(folder)
    return faster


def optimise_alike(version: Version, dataset: str, policy: Policy) -> tuple[Version, Verdict, str] | None:
    """Returns a faster version at the same depth, with its verdict and report, if one passes the gate."""
    found = optimize(version.uri, dataset, DEFAULT_MAX_LOSS, [count_layers(fetch_model(version.ref))], 0)
    if found.model == version.uri:
        return None
    judged = Gate(policy).promote(found.model, is_dry_run=True)
    return (Registry().resolve(found.model), judged, str(judged.report)) if judged.passed else None
