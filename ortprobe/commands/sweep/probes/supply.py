"""Makes one call with the arguments that its parameters ask for, and releases what the rules say is ours."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ortprobe.contract import functions, release_functions
from ortprobe.contract.types import Function, Rule
from ortprobe.errors import OrtError, UnsupportedError

if TYPE_CHECKING:
    from ortprobe.runtime import Runtime


class Made(str):
    """Stands for the object of this name, where an argument is described before there is a runtime."""


class Supply:
    """The objects of one case. Each is made when it is first asked for, and `stack` releases it.

    `makers` make objects by name. A handle type without a maker comes from a function that hands it out.
    `describe` gives the usual argument for a function's parameter. `lasting` outlives this supply.
    """

    def __init__(
        self,
        ort: Runtime,
        stack: ExitStack,
        makers: Mapping[str, Callable[[Supply], Any]],
        describe: Callable[[Function, str], Any],
        lasting: Supply | None = None,
    ) -> None:
        self.ort, self.api, self.stack = ort, ort.api, stack
        self._makers, self._describe = makers, describe
        self.lasting = lasting or self
        self._objects: dict[str, Any] = {}
        self._ours: dict[Any, object] = {}  # a pointer's owner, as its address may be used again

    def get(self, name: str) -> Any:
        if name not in self._objects:
            self._objects[name] = self._makers[name](self) if name in self._makers else self._produce(name)
        return self._objects[name]

    def _produce(self, resource: str) -> Any:
        function = _producers().get(resource)
        if function is None:
            raise UnsupportedError(f"the sweep cannot make an {resource}")
        try:
            made = self.call(function)
        except OrtError as error:
            raise UnsupportedError(f"it needs an {resource}, and {error}") from None
        if not made:
            raise UnsupportedError(f"it needs an {resource}, and {function} gave none")
        return made[0] if isinstance(made, list) else made

    def resolve(self, value: Any) -> Any:
        if isinstance(value, Made):
            return self.get(value)
        return [self.resolve(each) for each in value] if isinstance(value, list) else value

    def arguments(self, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """By their C names, in order. `given` replaces the usual ones."""
        function = functions()[name]
        return {
            each: self.resolve(given[each] if each in given else self._describe(function, each))
            for each in _parameters(getattr(self.api, name))
        }

    def call(self, name: str, /, **given: Any) -> Any:
        return self.invoke(name, self.arguments(name, given))

    def invoke(self, name: str, arguments: Mapping[str, Any]) -> Any:
        function, passed = functions()[name], dict(arguments)
        nulled = [rule for rule in function.rules if rule.ownership == "consumed-if-nulled"]
        for rule in nulled:
            passed[rule.parameter] = self.ort.ffi.new(f"{rule.resource}*[]", arguments[rule.parameter])
        try:
            result = getattr(self.api, name)(*passed.values())
        finally:
            for rule in nulled:
                for before, after in zip(arguments[rule.parameter], passed[rule.parameter], strict=True):
                    if not after:
                        del self._ours[before]
        results = _by_name(function, result)
        for rule in function.rules:
            if rule.ownership in ("consumed", "released"):
                self._ours.pop(arguments[rule.parameter], None)
            elif rule.parameter in results:
                self._take(rule, results, arguments)
        return result

    def own(self, pointer: Any, release: Callable[[Any], object]) -> Any:
        """Releases it at the end of the case, unless a call takes it over before then."""
        owner = self._ours[pointer] = object()
        self.stack.callback(lambda: pointer and self._ours.get(pointer) is owner and release(pointer))
        return pointer

    def _take(self, rule: Rule, results: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        value, kind = results[rule.parameter], rule.ownership
        release = functions().get(release_functions().get(rule.resource or "", ""))
        given = arguments.get(rule.parameter) or ()
        if kind.startswith("block"):
            allocator = next(value for name, value in arguments.items() if name.endswith("allocator"))
            free = functools.partial(self.api.AllocatorFree, allocator)
            if kind == "block-deferred":
                self.stack.callback(lambda: value[0] and free(value[0]))
                return
            self.own(value, free)
            for index in range(results[rule.count] if rule.count and value else 0):
                self.own(value[index], free if kind == "block-of-blocks" else self.api.ReleaseValue)
        elif kind == "owned-async":
            self.api.ReleaseStatus(self.get("statuses").get())  # waits for the callback
            self.stack.callback(lambda: [self.api.ReleaseValue(each) for each in value if each not in given])
        elif release and kind in ("owned", "counted", "owned-if-null"):
            # A release that takes a second argument takes the count that came with the pointer.
            count = list(results.values())[1 : len(release.parameters)]
            for each in value if isinstance(value, list) else [value]:
                if each and each not in given:
                    self.own(each, lambda pointer: getattr(self.api, release.name)(pointer, *count))


@functools.cache
def _parameters(wrapper: Callable[..., Any]) -> list[str]:
    return [name.removesuffix("_") for name in inspect.signature(wrapper, follow_wrapped=False).parameters]


def _by_name(function: Function, result: Any) -> dict[str, Any]:
    """What a wrapper returned, by the names of the C parameters."""
    filled = {rule.parameter for rule in function.rules if rule.ownership.startswith("owned-")}
    names = [each.name for each in function.parameters if each.direction == "out" or each.name in filled]
    values = result if isinstance(result, tuple) else (result,)
    if len(names) > len(values):
        names = [name for name in names if all(each.length != name for each in function.parameters)]
    return dict(zip(names, values, strict=False))


@functools.cache
def _producers() -> dict[str, str]:
    """For each handle type, the first function that creates one, or else the first that hands one out."""
    found: dict[str, str] = {}
    for function in sorted(functions().values(), key=lambda each: not each.name.startswith("Create")):
        for rule in function.rules:
            if rule.resource and rule.ownership in ("owned", "counted", "borrowed"):
                found.setdefault(rule.resource, function.name)
    return found
