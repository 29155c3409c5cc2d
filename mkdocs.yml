site_name: shardmark
site_description: Stream Hugging Face datasets into PyTorch and resume exactly.
site_dir: build/site
strict: true
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Learn: [tutorial.md, how-it-works.md, migrating.md]
  - Use: [frameworks.md, changing.md, hub.md, formats.md, tuning.md, faults.md, troubleshooting.md]
  - Look up: [api.md, guarantees.md, seeds.md, splitting.md, holdouts.md, order.md, state.md, performance.md, glossary.md]
