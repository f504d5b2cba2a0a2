extends: fast
steps: 1000
objective:
  name: word-order
  swap_rate: 0.2
