from branchwise.rows.question import *  # noqa: F403
