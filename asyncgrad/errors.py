"""Every error that asyncgrad raises on purpose."""


class AsyncgradError(Exception):
    """The base of all the others."""


class InputError(AsyncgradError, ValueError):
    """An argument cannot be used as given."""


class InputTypeError(InputError, TypeError):
    """An argument is of the wrong type."""


class ShapeError(InputError):
    """Shapes do not fit an operation."""


class OutOfRangeError(InputError, IndexError):
    """An index lies outside its axis."""


class CheckpointError(AsyncgradError, ValueError):
    """A checkpoint is missing, broken or incomplete."""


class UnsupportedError(CheckpointError):
    """A checkpoint needs an architecture or a setting that is not implemented."""


class MissingExtraError(AsyncgradError, ImportError):
    """A feature needs an optional library that is not installed."""


class UsageError(AsyncgradError, RuntimeError):
    """A call was made where it cannot work, such as a blocking read inside an event loop."""


class ClosedError(UsageError):
    """The model or device was closed before or during the call."""


class OverloadedError(AsyncgradError, RuntimeError):
    """Too many requests are waiting. Nothing was queued, so it is safe to retry."""


class DeviceError(AsyncgradError, RuntimeError):
    """A device is missing, or cannot do what was asked."""


class DeviceLostError(DeviceError):
    """The device failed and took its tensors and models with it. Load them again."""


class CompileError(DeviceError):
    """A kernel did not compile."""


class OutOfMemoryError(AsyncgradError, MemoryError):
    """The device has no room, even with every idle buffer evicted. It stays usable."""


def own_copy(error: Exception) -> Exception:
    """Each caller adds its own frames to what it raises, and ours would keep device memory alive."""
    return type(error)(*error.args) if isinstance(error, AsyncgradError) else error
