"""Batches for an exported program, from `.npz` and `.safetensors` files that are keyed by argument name."""

import contextlib
import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy
import torch
from numpy.lib import format as npy
from torch import Tensor

from amp_fx.compat import graphs, programs, sizes, tensors
from amp_fx.support.batches import Batch, FileBatch
from amp_fx.support.devices import dtype_name
from amp_fx.support.errors import ArgumentError, first_line, suggestion

_NAME_THEM = " Save each array under its argument's name, as in numpy.savez(file, **arrays)."
_LONGEST_HEADER = 100_000_000  # in bytes, as in safetensors itself
_SAFETENSORS_DTYPES = {
    "BOOL": torch.bool, "BF16": torch.bfloat16, "C64": torch.complex64,
    "F16": torch.float16, "F32": torch.float32, "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
    "U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64,
}  # fmt: skip


def batches_for(program: torch.export.ExportedProgram, paths: list[Path]) -> list[Batch]:
    """One batch for each file. The arguments that are no tensors keep the values of the program's example."""
    args, kwargs = program.example_inputs
    named = dict(zip(programs.argument_names(program.module())[: len(args)], args, strict=True)) | kwargs
    keys = ["_".join(map(str, tensors.key_names(path))) for path, _ in tensors.tree_flatten_with_path(named)[0]]
    return [_batch(program, keys, path) for path in paths]


def _batch(program: torch.export.ExportedProgram, keys: list[str], path: Path) -> Batch:
    if (suffix := path.suffix.lower()) not in (".npz", ".safetensors"):
        raise ArgumentError(f"{path}: expected a .npz or a .safetensors file, keyed by argument name.")
    leaves, tree = tensors.tree_flatten(program.example_inputs)
    places = {key: place for place, key in enumerate(keys) if isinstance(leaves[place], Tensor)}
    traced = programs.user_inputs(program)
    examples = {key: graphs.value_of(traced[place]) for key, place in places.items()}
    with _reading(path):
        header = _npz_header(path) if suffix == ".npz" else _safetensors_header(path)
    _check_header(header, examples, keys, path)
    with _reading(path):
        found = _npz_data(path, examples) if suffix == ".npz" else _safetensors_data(path)
    for key, example in examples.items():
        given, value = found[key], found[key].to(example.dtype)
        if not example.is_floating_point() and not torch.equal(value.to(given.dtype), given):
            raise _misfit(path, key, given, example)
        if not torch.equal(value.isinf(), given.isinf()):
            raise ArgumentError(f"{path}: the key {key!r} has values beyond the range of {dtype_name(example.dtype)}.")
        leaves[places[key]] = value.to(leaves[places[key]].device)
    return FileBatch(*tensors.tree_unflatten(leaves, tree), path=path)


def _check_header(header: dict[str, Tensor], examples: dict[str, Tensor], keys: list[str], path: Path) -> None:
    """Raise unless a file's keys, shapes and dtypes fit. It may be a huge checkpoint."""
    if (key := min(header.keys() - set(keys), default=None)) is not None:
        hint = _NAME_THEM if key.startswith("arr_") else suggestion(key.lower(), examples.keys() - header.keys())
        raise ArgumentError(f"{path}: the key {key!r} is no argument. Expected {', '.join(examples)}.{hint}")
    seen: dict[str, tuple[str, int]] = {}
    for key, example in examples.items():
        if key not in header:
            raise ArgumentError(f"{path}: the key {key!r} is missing. Expected {_described(example)}.")
        if not _fits(header[key], example):
            raise _misfit(path, key, header[key], example)
        for dim, (size, symbol) in enumerate(zip(header[key].shape, example.shape, strict=True)):
            other, same = seen.setdefault(str(symbol), (key, size))
            if same != size:
                raise ArgumentError(
                    f"{path}: the key {key!r} has size {size} in dimension {dim}. Expected {same}, as in {other!r}."
                )


def _misfit(path: Path, key: str, given: Tensor, example: Tensor) -> ArgumentError:
    actual = _described(given) if given.numel() else "empty"
    return ArgumentError(f"{path}: the key {key!r} is {actual}. Expected {_described(example)}.")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn the errors of the libraries that read `path` into one that names it."""
    try:
        yield
    except ArgumentError:
        raise
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror or error}.") from error
    except MemoryError as error:
        raise ArgumentError(f"{path} does not fit in memory. Split it into smaller batches.") from error
    except Exception as error:
        problem = f"is truncated, or is no {path.suffix.lower()} file"
        raise ArgumentError(f"{path} {problem} ({first_line(error)}).") from error


def _safetensors_header(path: Path) -> dict[str, Tensor]:
    """A meta tensor for each key. `safe_open` would map the whole file into memory."""
    with path.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) > _LONGEST_HEADER:
            raise ValueError("header too large")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    header = {}
    for key, entry in entries.items():
        if (dtype := _SAFETENSORS_DTYPES.get(entry["dtype"])) is None:
            raise ArgumentError(f"{path}: the key {key!r} has the unsupported dtype {entry['dtype']!r}.")
        header[key] = torch.empty(entry["shape"], dtype=dtype, device="meta")
    return header


def _safetensors_data(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load

    return load(path.read_bytes())


def _npz_header(path: Path) -> dict[str, Tensor]:
    """A meta tensor for each key."""
    header = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if not name.endswith(".npy") or "/._" in f"/{name}":  # an archiver's own file
                continue
            key = name.removesuffix(".npy")
            with archive.open(name) as file:
                is_first_format = npy.read_magic(file) == (1, 0)
                read = npy.read_array_header_1_0 if is_first_format else npy.read_array_header_2_0
                shape, _, dtype = read(file)
            try:
                like = _tensor(numpy.empty(0, dtype))
            except TypeError as error:
                hint = _NAME_THEM if key.startswith("arr_") else ""
                raise ArgumentError(
                    f"{path}: the key {key!r} holds text or objects. Expected numbers of up to 64 bits.{hint}"
                ) from error
            header[key] = like.new_empty(shape, device="meta")
        if archive.namelist() and not header:
            raise ArgumentError(f"{path} holds no NumPy arrays.{_NAME_THEM}")
    return header


def _npz_data(path: Path, keys: Iterable[str]) -> dict[str, Tensor]:
    with numpy.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
        return {key: _tensor(archive[key]) for key in keys}


def _tensor(array: numpy.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _fits(given: Tensor, example: Tensor) -> bool:
    """Whether the shape and the kind of dtype fit. NumPy's are often wider than the model's."""
    if given.dim() != example.dim() or given.is_complex() != example.is_complex():
        return False
    if example.is_floating_point() and not given.is_floating_point():  # pixels of uint8 are not yet scaled
        return False
    limits = zip(given.shape, map(sizes.limits, example.shape), strict=True)
    return all((least or 1) <= size <= (most or size) or size == least == 0 for size, (least, most) in limits)


def _described(tensor: Tensor) -> str:
    def size(least: int | None, most: int | None) -> str:
        if least == most is not None:
            return str(least)
        return f"{least or 1}..{most or ''}" if least or most else "any"

    return f"{dtype_name(tensor.dtype)} of size [{', '.join(size(*sizes.limits(length)) for length in tensor.shape)}]"
