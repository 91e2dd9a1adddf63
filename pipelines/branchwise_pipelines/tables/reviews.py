from branchwise_pipelines.ingest.reviews import *  # STUB
