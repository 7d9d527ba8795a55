"""What `transform` and `apply` do with their example."""

from torch import nn

from amp_fx.capture.breaks import Cause, TraceFailure
from amp_fx.module import routes
from amp_fx.module.program import Program
from amp_fx.policy.settings import tensors_of
from amp_fx.support import source
from amp_fx.support.errors import AmpFxError, ArgumentError, NothingCastWarning, first_line


def capture_example(program: Program) -> None:
    """Check the example, if there is one, and capture the graph for it. The model is not run."""
    if (example := program.example) is None:
        return
    example.check_fits(program.forward, "example_inputs and example_kwargs" if example.kwargs else "example_inputs")
    settings, held = program.settings, tensors_of(program.model, example)
    if any(map(nn.parameter.is_lazy, held)):  # tracing would initialise them
        return
    found = program.prepare(example) if settings.capture else None
    if isinstance(found, TraceFailure) and found.cause is Cause.RAISES:
        try:
            routes.run_on_copy(program, example)
        except AmpFxError:
            raise
        except Exception as error:
            place = source.of_stack(found.stack).suffix
            raise ArgumentError(f"The model fails on example_inputs with {first_line(error)}{place}") from error
    elsewhere = held and all(each.device.type != settings.device for each in held)
    is_idle = found is None or isinstance(found, TraceFailure) or not found.lowered.changes_anything
    if settings.enabled is not False and elsewhere and is_idle:
        source.warn(
            f"Nothing will be cast: device={settings.device!r}, but no tensor of the model or the examples is there. "
            f"Move them, or pass device={held[0].device.type!r}, policy={settings.device!r} for the same rules here.",
            NothingCastWarning,
        )
