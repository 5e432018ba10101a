"""Makes the top-level models/ importable as asyncgrad.models when Python runs from a checkout.

An installed copy has a real package of this name, which takes precedence over this file.
"""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent.parent / "models")]
