from branchwise.rows.source import *  # noqa: F403
