# A training run of your own. Paths are relative to this file, and only `series` and `probe` are required.
series: my-run                  # holds checkpoint-N folders, and a tokenizer in or beside them
probe: {path: probe.jsonl, tokens: 262144, context: 128}
exposure: my-run/exposure.csv
dictionary: {features: 1024, active: 24}
tasks: [loss:english, loss:french, blimp/anaphor_gender_agreement.jsonl]
forecast:
  plans: {more_french: {mix: {english: 1, french: 1}}}
wandb: {project: tdyn, mode: offline}
seed: 0
