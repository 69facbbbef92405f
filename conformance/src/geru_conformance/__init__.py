"""The suite that judges every geru backend: `python -m geru_conformance NAME`. Only `Place` is public."""

from geru_conformance._place import Place

__all__ = ["Place"]
