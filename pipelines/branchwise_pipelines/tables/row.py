from branchwise.rows.row import *  # noqa: F403
