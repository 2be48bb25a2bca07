"""Runs the hardware engine on the kernel's software clock, which every machine has.

Takes the output's path, and as JSON the request's fields and a few that disturb the recording.
"""

import json
import os
import sys
import time
import warnings

from support import pmu

from brstack.engines.common.request import Request
from brstack.engines.hardware import session
from brstack.formats.perf_data.abi import Sample
from brstack.formats.perf_data.writer import Writer
from brstack.model.description import Description
from brstack.model.errors import BrstackError


class SlowWriter(Writer):
    def end_round(self):
        super().end_round()
        time.sleep(stall)


warnings.filterwarnings("ignore", "every sample's branch stack is empty")
fields = json.loads(sys.argv[2])
stall = fields.pop("stall", 0)
ring_size = fields.pop("ring_size", 1 << 21)
words = fields.pop("words", "any,u")
plan = pmu.plan(words, pmu.host(cpus=tuple(range(os.cpu_count()))), **fields)
(event,) = plan.events
samples = event.attr.sample_type & ~Sample.BRANCH_STACK
attr = event.attr._replace(type=1, config=0, sample_type=samples, branch_sample_type=0)
plan = plan._replace(events=(event._replace(attr=attr),))
writer = SlowWriter(sys.argv[1], Description((plan.description,)))
try:
    sys.exit(session.run(Request(**fields), plan, writer, ring_size))
except BrstackError as error:
    writer.abandon()
    print(error, file=sys.stderr)
    sys.exit(error.exit_status)
finally:
    writer.close()
