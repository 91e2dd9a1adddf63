from branchwise.rows.values import *  # noqa: F403
