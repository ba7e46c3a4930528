array: chime4
channels: [5, 1, 3, 4, 6] # The reference channel is first. CH0 is the headset, and CH2 faces backwards.
parts: [tr05_real, tr05_simu, dt05_real, dt05_simu, et05_real, et05_simu]
environments: [bus, caf, ped, str]
