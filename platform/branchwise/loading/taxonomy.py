"""The menus of a registered model's versions, for whatever meets names that its own version lacks."""

import logging

from branchwise.artifacts.ref import CHAMPION
from branchwise.contract.taxonomy import Taxonomy
from branchwise.errors import BranchwiseError
from branchwise.loading.resolve import find_model

logger = logging.getLogger(__name__)


def fetch_taxonomies(name: str) -> tuple[Taxonomy, Taxonomy]:
    """Returns the champion's and the latest version's. Each is empty where there is no such version."""
    from branchwise.registry.versions import Registry

    versions = [version for version in Registry().versions() if version.name == name]
    champions = [version for version in versions if CHAMPION in version.aliases]
    found = {}
    for ref in {version.ref for version in champions + versions[-1:]}:
        try:
            found[ref] = Taxonomy(find_model(ref).manifest.spec.questions)
        except BranchwiseError as error:  # a damaged version must not hold up its replacement
            logger.warning("Warning: any options that %s renamed are not known. %s", ref, error)
    champion, latest = (
        found.get(some[-1].ref, Taxonomy()) if some else Taxonomy() for some in (champions, versions)
    )
    return champion, latest
