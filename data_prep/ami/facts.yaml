array: ami # Array1's geometry. Array2 has no preset.
split: full-corpus-asr # A key of Lhotse's AMI partitions.
without_arrays: [IS1003b, IS1007d]
