"""Tiny pretrained recognizers with random weights, written in their libraries' directory formats."""

import io

import sentencepiece as spm
import torch
import transformers

PARAKEET = "nvidia/parakeet-ctc-0.6b"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
WHISPER = "openai/whisper-tiny"
FAMILIES = ["parakeet", "wav2vec2", "whisper", "speechbrain"]
ALPHABET = "abcdefghijklmnopqrstuvwxyz'"

SPEECHBRAIN_HYPERPARAMETERS = """
sample_rate: 16000
blank_index: 0
features: !new:speechbrain.lobes.features.Fbank
  n_mels: 16
normalize: !new:speechbrain.processing.features.InputNormalization
  norm_type: sentence
network: !new:speechbrain.lobes.models.CRDNN.CRDNN
  input_shape: [null, null, 16]
  cnn_blocks: 1
  cnn_channels: [4]
  inter_layer_pooling_size: [2]
  time_pooling: true
  time_pooling_size: 4
  rnn_class: !name:speechbrain.nnet.RNN.LSTM
  rnn_layers: 1
  rnn_neurons: 8
  dnn_blocks: 1
  dnn_neurons: 16
ctc_lin: !new:speechbrain.nnet.linear.Linear
  input_size: 16
  n_neurons: 29
encoder: !new:speechbrain.nnet.containers.LengthsCapableSequential
  input_shape: [null, null, 16]
  features: !ref <features>
  normalize: !ref <normalize>
  network: !ref <network>
asr: !new:torch.nn.ModuleList
  - [!ref <network>, !ref <ctc_lin>]
tokenizer: !new:sentencepiece.SentencePieceProcessor
modules:
  encoder: !ref <encoder>
pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer
  loadables:
    asr: !ref <asr>
    tokenizer: !ref <tokenizer>
"""


def _write_transformers_model(repository, directory, model_class, overrides):
    config = transformers.AutoConfig.from_pretrained(repository)
    (config.encoder_config if repository == PARAKEET else config).update(overrides)
    model = model_class.from_config(config, dtype=torch.float32)
    if repository == WHISPER:
        model.generation_config = transformers.GenerationConfig.from_pretrained(repository)
        model.generation_config.alignment_heads = [[0, 0]]
    model.save_pretrained(directory)
    transformers.AutoProcessor.from_pretrained(repository).save_pretrained(directory)


def _write_speechbrain_model(directory):
    from hyperpyyaml import load_hyperpyyaml

    (directory / "hyperparams.yaml").write_text(SPEECHBRAIN_HYPERPARAMETERS)
    torch.save(load_hyperpyyaml(SPEECHBRAIN_HYPERPARAMETERS)["asr"].state_dict(), directory / "asr.ckpt")
    tokenizer_file = io.BytesIO()
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(ALPHABET.upper())]),
        model_writer=tokenizer_file,
        model_type="char",
        vocab_size=29,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    (directory / "tokenizer.ckpt").write_bytes(tokenizer_file.getvalue())


def write_backend(family, directory):
    """Write a model of `family` to `directory`, and return its `model.recognizer` settings."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    if family == "parakeet":
        sizes |= {"num_key_value_heads": 2, "subsampling_conv_channels": 8, "initializer_range": 0.2}
        _write_transformers_model(PARAKEET, directory, transformers.AutoModelForCTC, sizes)
    elif family == "wav2vec2":
        sizes |= {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
        _write_transformers_model(WAV2VEC2, directory, transformers.AutoModelForCTC, sizes)
    elif family == "whisper":
        sizes = {"d_model": 8}
        for stack in ("encoder", "decoder"):
            sizes |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 1, f"{stack}_ffn_dim": 16}
        _write_transformers_model(WHISPER, directory, transformers.AutoModelForSpeechSeq2Seq, sizes)
    else:
        _write_speechbrain_model(directory)
    return {"name": "speechbrain" if family == "speechbrain" else "pretrained", "source": str(directory)}
