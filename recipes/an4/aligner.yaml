# A short first run of the recognizer, which phrases.py uses for forced alignment.
trainer: {max_steps: 700}
