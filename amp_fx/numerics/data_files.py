"""Batches for an exported program, from `.npz` and `.safetensors` files that are keyed by argument name."""

from pathlib import Path

import numpy
import torch
from torch import Tensor

from amp_fx.compat import graphs, programs, sizes, tensors
from amp_fx.support.batches import Batch, FileBatch
from amp_fx.support.devices import dtype_name
from amp_fx.support.errors import ArgumentError, first_line, suggestion

_NAME_THEM = " Save each array under its argument's name, as in numpy.savez(file, **arrays)."


def batches_for(program: torch.export.ExportedProgram, paths: list[Path]) -> list[Batch]:
    """One batch for each file. The arguments that are no tensors keep the values of the program's example."""
    args, kwargs = program.example_inputs
    named = dict(zip(programs.argument_names(program.module())[: len(args)], args, strict=True)) | kwargs
    keys = ["_".join(map(str, tensors.key_names(path))) for path, _ in tensors.tree_flatten_with_path(named)[0]]
    return [_batch(program, keys, path) for path in paths]


def _batch(program: torch.export.ExportedProgram, keys: list[str], path: Path) -> Batch:
    found = _read(path)
    leaves, tree = tensors.tree_flatten(program.example_inputs)
    wanted = {key: place for place, key in enumerate(keys) if isinstance(leaves[place], Tensor)}
    if (key := min(found.keys() - set(keys), default=None)) is not None:
        hint = _NAME_THEM if key.startswith("arr_") else suggestion(key.lower(), wanted.keys() - found.keys())
        raise ArgumentError(f"{path}: the key {key!r} is no argument. Expected {', '.join(wanted)}.{hint}")
    traced, seen = programs.user_inputs(program), dict[str, tuple[str, int]]()
    for key, place in wanted.items():
        example = graphs.value_of(traced[place])
        if key not in found:
            raise ArgumentError(f"{path}: the key {key!r} is missing. Expected {_described(example)}.")
        if not _fits(found[key], example):
            given = _described(found[key]) if found[key].numel() else "empty"
            raise ArgumentError(f"{path}: the key {key!r} is {given}. Expected {_described(example)}.")
        for dim, (size, symbol) in enumerate(zip(found[key].shape, example.shape, strict=True)):
            other, same = seen.setdefault(str(symbol), (key, size))
            if same != size:
                raise ArgumentError(
                    f"{path}: the key {key!r} has size {size} in dimension {dim}. Expected {same}, as in {other!r}."
                )
        leaves[place] = found[key].to(leaves[place].device, example.dtype)
        if not torch.equal(leaves[place].isinf().cpu(), found[key].isinf()):
            raise ArgumentError(f"{path}: the key {key!r} has values beyond the range of {dtype_name(example.dtype)}.")
    return FileBatch(*tensors.tree_unflatten(leaves, tree), path=path)


def _read(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load

    if (suffix := path.suffix.lower()) not in (".npz", ".safetensors"):
        raise ArgumentError(f"{path}: expected a .npz or a .safetensors file, keyed by argument name.")
    try:
        if suffix == ".safetensors":
            return load(path.read_bytes())
        with numpy.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
            # An archiver may have added files of its own.
            members = archive.zip.namelist() if archive.zip else []
            names = [each for each in members if each.endswith(".npy") and "/._" not in f"/{each}"]
            if members and not names:
                raise ArgumentError(f"{path} holds no NumPy arrays.{_NAME_THEM}")
            return {key: _tensor(archive, key, path) for key in (each.removesuffix(".npy") for each in names)}
    except ArgumentError:
        raise
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:
        raise ArgumentError(f"{path} is truncated, or is no {suffix} file ({first_line(error)}).") from error


def _tensor(archive: numpy.lib.npyio.NpzFile, key: str, path: Path) -> Tensor:
    try:
        array = archive[key]
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (AttributeError, TypeError, ValueError) as error:
        hint = _NAME_THEM * key.startswith("arr_")
        raise ArgumentError(
            f"{path}: the key {key!r} holds text or objects. Expected numbers of up to 64 bits.{hint}"
        ) from error


def _fits(given: Tensor, example: Tensor) -> bool:
    """NumPy's own dtypes are often wider than the model's. Any will do that has the values."""
    if given.dim() != example.dim() or given.is_complex() != example.is_complex():
        return False
    if example.is_floating_point() and not given.is_floating_point():  # pixels of uint8 are not yet scaled
        return False
    if not example.is_floating_point() and not torch.equal(given.to(example.dtype).to(given.dtype), given):
        return False
    limits = zip(given.shape, map(sizes.limits, example.shape), strict=True)
    return all((least or 1) <= size <= (most or size) or size == least == 0 for size, (least, most) in limits)


def _described(tensor: Tensor) -> str:
    def size(least: int | None, most: int | None) -> str:
        if least == most is not None:
            return str(least)
        return f"{least or 1}..{most or ''}" if least or most else "any"

    return f"{dtype_name(tensor.dtype)} of size [{', '.join(size(*sizes.limits(each)) for each in tensor.shape)}]"
