"""Sees what is done to a base's weights between their loading and their placing.

So no family or adapter method has to declare that it reads or changes them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from trainer.compat.keeping import MAY_SWAP_DATA, writes_to

# These tell a tensor's form, or give a view of it. Any other function counts as a use of its values.
_OF_THE_FORM = {"__get__", "__set__", "__hash__", "__len__", "dim", "size", "numel", "element_size", "requires_grad_"}
_OF_THE_FORM |= {"is_floating_point", "untyped_storage", "detach", "flatten", "view", MAY_SWAP_DATA}


class NeedsReading(Exception):
    """The kept weights will not do for this job, which must read the base from its files."""


class _Origin(NamedTuple):
    """A weight as it was loaded."""

    model: str
    path: str
    offset: int
    size: int
    stride: tuple[int, ...] | None  # None if it is contiguous


class WeightWatch(TorchFunctionMode):
    """It follows storages, so it sees through views and `.data`. It keeps none of them alive."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[str] = set()  # the models of which some weight's values were read or changed
        self._origins: WeakKeyDictionary[UntypedStorage, list[_Origin]] = WeakKeyDictionary()
        self._outlines: set[str] = set()
        self._is_paused = False

    def add(self, name: str, model: nn.Module, is_outline: bool) -> None:
        """A use of an outline's weights raises `NeedsReading`."""
        if is_outline:
            self._outlines.add(name)
        for path, weight in model.named_parameters():
            if type(weight) is nn.Parameter:
                self._follow(name, path, weight)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The methods of this class are for use within it."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def is_blank(self, tensor: Tensor) -> bool:
        return any(origin.model in self._outlines for origin in self._origins_of(tensor))

    def identify(self, tensor: Tensor) -> tuple[str, str] | None:
        """Its model and a name within that, if it is the whole of a weight that is still as its file has it."""
        origin = self._origin_of(tensor)
        return origin and (origin.model, f"{origin.path}{list(tensor.shape)}")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        weights = [] if self._is_paused else [it for it in _tensors_in([args, kwargs]) if self._origins_of(it)]
        if not weights:
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in _OF_THE_FORM:
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and not self._origins_of(result):  # a copy, where no view would do
                self._note_use(weights)
            return result
        if _only_rearranges(func, args, kwargs) and (origin := self._origin_of(weight := args[0])):
            result = weight if origin.model in self._outlines else func(*args, **kwargs)
            self._origins_of(weight).remove(origin)
            self._follow(origin.model, f"{origin.path} {kwargs.get('memory_format')}", result)
            return result
        self._note_use(weights)
        before = [writes_to(weight) for weight in weights]
        result = func(*args, **kwargs)
        for weight, writes in zip(weights, before, strict=True):
            if writes_to(weight) != writes:
                self._origins.pop(weight.untyped_storage(), None)
        return result

    def _follow(self, model: str, path: str, weight: Tensor) -> None:
        origin = _Origin(model, path, int(weight.storage_offset()), weight.numel(), _stride(weight))
        self._origins.setdefault(weight.untyped_storage(), []).append(origin)

    def _origin_of(self, tensor: Tensor) -> _Origin | None:
        for origin in self._origins_of(tensor):
            is_whole = (origin.offset, origin.size) == (tensor.storage_offset(), tensor.numel())
            if is_whole and (origin.model in self._outlines or origin.stride == _stride(tensor)):
                return origin
        return None

    def _origins_of(self, tensor: Tensor) -> list[_Origin]:
        return self._origins.get(tensor.untyped_storage(), [])

    def _note_use(self, weights: list[Tensor]) -> None:
        self.used |= {origin.model for weight in weights for origin in self._origins_of(weight)}
        if self.used & self._outlines:
            raise NeedsReading


def _only_rearranges(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """As `Module.to(memory_format=...)` does. The result is the same weight, under a name that tells its layout."""
    is_bare = all(argument is None or argument is False for argument in args[1:])
    return func is Tensor.to and is_bare and kwargs.keys() <= {"memory_format"}


def _stride(tensor: Tensor) -> tuple[int, ...] | None:
    return None if tensor.is_contiguous() else tensor.stride()


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
