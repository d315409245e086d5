"""The parameters of a checkpoint whose linear layers are already quantized."""

from collections.abc import Iterable, Sequence
from functools import partial

from trtstack_builder.checkpoint.raw import RawTensor
from trtstack_builder.checkpoint.source import Source
from trtstack_builder.checkpoint.tensors import Naming, StoredTensors
from trtstack_builder.errors import BuildError
from trtstack_builder.importers.scheme import Scheme
from trtstack_builder.importers.stored_layer import StoredLayer
from trtstack_builder.parameter import Parameter


class QuantizedTensors(StoredTensors):
    """Opening it sets `prequantized` on each quantized matrix. The others are read as usual."""

    def __init__(self, source: Source, naming: Naming, scheme: Scheme) -> None:
        super().__init__(source, naming)
        self.scheme = scheme
        self._matrices: dict[str, Parameter] = {}  # by their layers' names
        self._raw: dict[str, RawTensor] = {}

    def declare(
        self, name: str, dims: Sequence[int], *, transposed: bool = False, twin: str | None = None
    ) -> Parameter:
        parameter = super().declare(name, dims, transposed=transposed, twin=twin)
        if len(dims) == 2:
            self._matrices[name.removesuffix(".weight")] = parameter
        return parameter

    def is_said_to_be_quantized(self, matrix: str) -> bool | None:
        """From the config alone, which may leave it open."""
        spellings = self._naming.spellings(matrix.removesuffix(".weight"))
        answers = set(map(self.scheme.covers, spellings))
        return False if False in answers else None if None in answers else True

    def kv_scales(self, attention: str) -> tuple[float, float] | None:
        """Those of an FP8 cache, where the checkpoint has them."""
        if self.scheme.kv_scales is None:
            return None
        key, value = self.scheme.kv_scales
        layer = self._layer(attention, (0, 0), (key, value))
        return (layer.scale(key), layer.scale(value)) if layer.tensors else None

    def _add(self, file: dict[str, RawTensor]) -> None:
        super()._add(file)
        self._raw |= {self._naming.renamed(name): raw for name, raw in file.items()}

    def _check_against_declarations(self) -> None:
        quantized = [
            name for name in self._matrices if f"{name}.{self.scheme.tensors[0]}" in self._raw
        ]
        if not quantized:
            raise BuildError(
                f"{self._source.model} says that it is quantized ({self.scheme.method}), but no "
                f"layer has a {self.scheme.tensors[0]} tensor"
            )
        for name in quantized:
            self._take_layer(name)
        endings = tuple(f".{name}" for name in self.scheme.kv_scales or ())
        self._set_aside([name for name in self._stored if name.endswith(endings)])
        super()._check_against_declarations()

    def _take_layer(self, name: str) -> None:
        parameter = self._matrices[name]
        layer = self._layer(name, parameter.dims, self.scheme.tensors)
        parameter.prequantized = partial(self.scheme.read, layer)
        del self._shapes[f"{name}.weight"]
        self._set_aside(f"{name}.{tensor}" for tensor in layer.tensors)
        # AutoGPTQ gives a bias of zeros to a layer that has none.
        bias = f"{name}.bias"
        if bias in self._raw and bias not in self._shapes:
            stored = self._layer(name, parameter.dims, ["bias"]).floats("bias", (layer.rows,))
            self._set_aside([] if stored.any() else [bias])

    def _layer(self, name: str, dims: Sequence[int], tensors: Iterable[str]) -> StoredLayer:
        found = {t: self._raw[f"{name}.{t}"] for t in tensors if f"{name}.{t}" in self._raw}
        return StoredLayer(name, dims[0], dims[1], found)

    def _set_aside(self, names: Iterable[str]) -> None:
        """Keeps tensors from counting as unexpected."""
        for name in names:
            del self._stored[name]
