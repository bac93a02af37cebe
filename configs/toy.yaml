# For `tdyn toy`: sums arrive after step 600, and facts are dropped after step 1200.
steps: 1800
save_every: 150
mix:
  0: {grammar: 1, facts: 1}
  600: {grammar: 1, facts: 1, sums: 2}
  1200: {grammar: 1, sums: 1}
seed: 0
