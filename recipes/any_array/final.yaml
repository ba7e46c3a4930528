# No training: the tuned model with a longer WPE in its second pass, which is too slow for training.
data: {test_count: 2}
model:
  filters: [{name: wpe, taps: 3, iterations: 1, floor: 0.05, guided_taps: 9, caution: 0.7}]
trainer: {max_steps: 0}
