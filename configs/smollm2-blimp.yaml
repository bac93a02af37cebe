# Subject-verb agreement in three layers of SmolLM2-135M. Put English text in probe.jsonl, and BLiMP's files in blimp/.
series: [HuggingFaceTB/SmolLM2-135M, HuggingFaceTB/SmolLM2-135M-Instruct]
probe: {path: probe.jsonl, tokens: 32768, context: 128}
components: {layers: [8, 16, 24]}
dictionary: {features: 512, active: 16}
tasks: [blimp/regular_plural_subject_verb_agreement_1.jsonl]
intervene: {tokens: 2048, edges: 4, features: 1, audit: 2, components: 2}
