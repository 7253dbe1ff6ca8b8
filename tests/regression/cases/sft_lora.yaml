extends: _base.yaml

model:
  lora:
    enable: true
