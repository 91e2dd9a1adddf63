from branchwise.rows.columns import *  # noqa: F403
