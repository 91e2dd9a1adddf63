from branchwise.rows.truncation import *  # noqa: F403
