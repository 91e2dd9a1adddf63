"""Erasing requests from a log."""

from branchwise.artifacts.erasures import follow_log
from branchwise.formats.decision_log import LOG_FORMAT, DecisionLog, LogEntry, LogKind, dump_line, get_time
from branchwise.formats.erasures import ErasedRequest
from branchwise_pipelines.decision_log.join import read_files
from branchwise_pipelines.feedback import Erasure


def _remove(log: DecisionLog, kind: LogKind, erased: set[str]) -> list[str]:
    """Rewrites the files that hold any of the requests, and returns the request of each removed line."""
    files = log.files(kind, min(map(get_time, erased)))
    removed = []
    for file, lines in zip(files, read_files(files), strict=True):
        if gone := [(request_id, line) for request_id, line in lines if request_id in erased]:
            if kind == "decisions":  # before they go: records with no id are known by time
                log.append("erased", (dump_line(LOG_FORMAT.loads(ErasedRequest, line)) for _, line in gone))
            log.rewrite(file, (line for request_id, line in lines if request_id not in erased))
            removed += [request_id for request_id, _ in gone]
    return removed


def erase(log: DecisionLog, request_ids: set[str]) -> Erasure:
    """Removes the requests' decisions and outcomes from the log."""
    # The ids are written down first, so that no reader uses them, whatever is still on its way.
    log.append("erased", (dump_line(LogEntry(request_id=request_id)) for request_id in sorted(request_ids)))
    erased = log.erased()
    decisions = _remove(log, "decisions", erased)
    outcomes = _remove(log, "outcomes", erased)
    follow_log(log)
    return Erasure(
        decisions=len(decisions), outcomes=len(outcomes), not_found=sorted(request_ids - set(decisions))
    )
