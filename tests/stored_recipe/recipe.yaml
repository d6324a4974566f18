# A recipe of version 1, which every release must run. Never edit it. The tests put a model beside it.
version: 1
on_failed_gate: skip
steps:
  - check
  - train:
      data: colours.csv
      columns: {prompt: thing, response: colour}
      model: ./base
      name: first
      targets: [q_proj, v_proj]
      lr: [1e-5, 1e-2]
      max_steps: 8
      val: 0.25
      license: cc0-1.0
      classification: confidential
      best: val_loss
  - train:
      data: colours.csv
      columns: {prompt: thing, response: colour}
      continue: true
      name: second
      targets: [q_proj, v_proj]
      max_steps: 2
      val: 0.25
  - eval:
      metrics: [loss]
      base: false
      forgetting: false
      out: out/scores.csv
  - gate: loss < 100
  - export:
      quant: q8_0
      lora: true
      out: out/model
  - publish:
      repo: colours
