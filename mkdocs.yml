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
nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/resume.md
      - guides/migrating.md
      - guides/validation.md
      - guides/seeds.md
      - guides/mixing.md
      - guides/packing.md
      - guides/token-files.md
      - guides/chats.md
      - guides/changing.md
      - guides/cluster.md
      - guides/loss-spike.md
      - guides/bottleneck.md
      - guides/hub.md
  - Frameworks:
      - guides/accelerate.md
      - guides/trainer.md
      - guides/trl.md
      - guides/lightning.md
      - guides/torchtitan.md
      - guides/distributed.md
  - Reference:
      - reference/api.md
      - reference/troubleshooting.md
      - reference/faults.md
      - reference/guarantees.md
      - reference/formats.md
      - reference/streams.md
      - reference/randomness.md
      - reference/splitting.md
      - reference/changes.md
      - reference/state.md
      - reference/performance.md
      - reference/glossary.md
  - Internals:
      - internals/how-it-works.md
      - internals/order.md
      - internals/costs.md
