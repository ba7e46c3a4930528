# The shipped model's description.
model:
  stft: {size: 1024, hop: 256}
  filters: [{name: wpe, taps: 4, iterations: 1, floor: 0.05, guided_taps: 9, caution: 0.7}]
  localizer: spatial_vad
  extractors:
    - guided_mask_network
    - mixture_model
    - guided_mvdr
    - {name: detailed_post_filter, width: 48, layers: 5, stride: 2}
    - name: speaker_encoder
      calibration: # From calibrate.py.
        half_seconds: 2.332
        same_cosine: 0.796
        different_cosine: 0.094
        cosine_deviation: 0.128
        spatial_midpoint: 0.346
        spatial_width: 0.129
        spatial_nats: 4.534
        continuity_nats: 5.716
        conflict_nats: 8.603
        prior_nats: 0.456
  passes: 2
  recognizer: {name: pretrained, source: nvidia/parakeet-ctc-0.6b, revision: ad09ba1cc62743fbc9814de5d2016fca9096485a}
