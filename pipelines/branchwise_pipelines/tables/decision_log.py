from branchwise_pipelines.decision_log.source import *  # STUB
