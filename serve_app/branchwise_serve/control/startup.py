"""From the models that an endpoint is given to its first routes."""

from collections.abc import Sequence

from branchwise.errors import InputError
from branchwise.formats.decision_log import DecisionLog
from branchwise_serve.control.learner import note_log, route_student
from branchwise_serve.control.routes import Route, first_routes
from branchwise_serve.settings import ServeSettings


def prepare_routes(models: Sequence[str], settings: ServeSettings) -> tuple[list[Route], ServeSettings]:
    """Returns the routes and the settings, which a student changes."""
    if settings.decisions and settings.decisions.location:  # to report a bad store before a model is fetched
        DecisionLog.create(settings.decisions.location, {})
    if settings.learn:
        if len(models) > 1:
            raise InputError("--learn takes one MODEL. Start another endpoint for each of the others.")
        route, settings = route_student(models[0], settings)
        routes = [route]
    else:
        routes = first_routes(models)
    for route in routes:
        if route.model.manifest.takeover and not settings.learn:
            raise InputError(
                f"{route.model.uri} is a student, whose promise needs its audit. "
                "Serve its teacher with --learn."
            )
        if settings.decisions:
            note_log(route, settings.decisions.location)
    return routes, settings
