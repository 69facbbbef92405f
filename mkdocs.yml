site_name: geru
site_dir: build/site
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, toc.integrate]
extra_css: [site.css]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
exclude_docs: |
  data/
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Overview: index.md
  - Using geru: [backends.md, spec.md, api.md, deferred.md, rank-k.md, epilogues.md, step.md, torch.md, tuning.md, performance.md, cpu.md, webgpu.md, migrating.md]
  - Tutorials:
      - tutorials/index.md
      - tutorials/triton.md
      - tutorials/triton-sums.md
      - tutorials/triton-rank-k.md
      - tutorials/triton-shipped.md
      - tutorials/cute.md
      - tutorials/cute-copies.md
      - tutorials/cute-sums.md
      - tutorials/cute-rank-k.md
      - tutorials/cute-shipped.md
      - tutorials/cupy.md
      - tutorials/cupy-sums.md
      - tutorials/wgsl.md
      - tutorials/side-by-side.md
  - Extending geru: [architecture.md, writing-a-backend.md, plugin-api.md, toolkit.md, contributing.md, glossary.md]
