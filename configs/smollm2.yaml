# What instruction tuning changed in three layers of SmolLM2-135M. Put your chats in probe.jsonl.
series:
  - HuggingFaceTB/SmolLM2-135M
  - HuggingFaceTB/SmolLM2-135M-Instruct
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct  # the base model has no chat template
probe: {path: probe.jsonl, tokens: 32768, context: 128}
components: {layers: [4, 10, 16]}
dictionary: {features: 512, active: 16}
tasks: [loss]
intervene: {tokens: 2048, edges: 4, components: 4}
