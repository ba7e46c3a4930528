"""Third-party pretrained recognizers, all differentiable with respect to the waveform."""

from jointnet.recognize.pretrained.recognizer import PretrainedRecognizer, SpeechBrainRecognizer

__all__ = ["PretrainedRecognizer", "SpeechBrainRecognizer"]
