"""Set up once, repeat a step, tear down. Both probes are clean.

ortprobe run scripts/examples/inference.py
"""

import itertools
from collections.abc import Callable, Iterator

from ortprobe import Runtime

# y = Relu(x) for a float tensor of shape [batch, 4]. The path of your own model works here too.
MODEL = bytes.fromhex(
    "08073a450a0c0a0178120179220452656c751201675a180a017812130a110801120d0a07120562617463680a02080462"
    "180a017912130a110801120d0a07120562617463680a02080442040a00100d"
)


def probe_same_inputs(ort: Runtime) -> Iterator[Callable[[], object]]:
    with ort.session(MODEL, arena=False) as session:  # the arena would hide a kernel's leak
        feeds = session.example_inputs()
        yield lambda: session.run(feeds)


def probe_changing_batch_size(ort: Runtime) -> Iterator[Callable[[], object]]:
    with ort.session(MODEL) as session:
        batches = itertools.cycle([session.example_inputs({"batch": size}) for size in (1, 16)])
        yield lambda: session.run(next(batches))
