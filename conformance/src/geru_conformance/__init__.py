"""The suite that judges every geru backend: `python -m geru_conformance NAME`. Nothing here is public."""
