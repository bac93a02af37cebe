# Pythia-70m from the hub, at 24 log-spaced steps. Its learning rates are known, so it needs no `exposure`.
series: {path: EleutherAI/pythia-70m, count: 24, spacing: log}
probe: {dataset: NeelNanda/pile-10k, domain_column: meta.pile_set_name, tokens: 524288}
dictionary: {features: 4096}
budget: {memory: 8, downloads: 2}
