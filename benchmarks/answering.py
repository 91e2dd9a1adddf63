"""Answers each line of input, a JSON list of requests, in fp32, and prints the seconds that it took.

It uses only the released surface, so any release can run it. The first line printed says which one did.
"""

import json
import sys
import time

import branchwise

if __name__ == "__main__":
    decider = branchwise.Decider.load(sys.argv[1], precision="fp32")
    print(json.dumps(branchwise.__file__), flush=True)
    for line in sys.stdin:
        requests = json.loads(line)
        started = time.perf_counter()
        decider.decide_many(requests)
        print(time.perf_counter() - started, flush=True)
