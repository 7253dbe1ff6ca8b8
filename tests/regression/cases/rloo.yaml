extends: grpo.yaml

rl:
  algorithm: rloo
