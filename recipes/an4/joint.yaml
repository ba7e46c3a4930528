# All stages jointly, including the recognizer. run.py sets the runs that initialize them.
loss: {doa: 1, activity: 1, mask: 0.5, signal: 0.05, ctc: 1}
optimizer: {weight_decay: 0.05}
