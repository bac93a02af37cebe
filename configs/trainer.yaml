# A Hugging Face Trainer's output_dir, whole models or PEFT adapters. The learning rates come from trainer_state.json.
# Set `save_total_limit=None` when you train, and pass `processing_class` so that the tokenizer is saved.
series: output_dir
probe: held-out.jsonl
