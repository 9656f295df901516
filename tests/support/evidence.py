"""Evidence for the judge, made by hand."""

import numpy as np

from ortprobe.judge.evidence import Group, Module, Site, Traits
from ortprobe.judge.stacks import Stacks

PLUGIN = Module("/libops.so", owned=True, operators=True)
ORT = Module("/libonnxruntime.so", owned=True, runtime=True)
PROGRAM = Module("/server", program=True, client=True)
SESSION, VALUE = 100, 101


class Groups:
    """Every group is heap of `owner`'s, but for the two handles above."""

    def __init__(self, owner=PLUGIN, made_in=None, finalized=(), **fields):
        self.owner, self.made_in, self._finalized, self.fields = owner, made_in, dict(finalized), fields

    def group(self, key):
        resource = {SESSION: "OrtSession", VALUE: "OrtValue"}.get(key, "heap")
        return Group(Site(resource, "malloc", call=self.made_in, native=((self.owner, 0),)), **self.fields)

    def traits(self, keys):
        return Traits(*[np.zeros(len(keys), bool)] * 7, *[np.zeros(len(keys), np.int64)] * 4)

    def call(self, id_):
        return None

    def finalized(self):
        return self._finalized


def unnamed_stacks():
    return Stacks(lambda addresses: {})
