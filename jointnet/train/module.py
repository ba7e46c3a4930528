"""The LightningModule."""

import json
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from jointnet.data import Batch, Corpus
from jointnet.evaluate.aggregation import METRICS, Score, summarize_scores
from jointnet.evaluate.scoring import decode_streams, is_blind_separator, run_model, score_batch, score_output
from jointnet.layers.compilation import compile_regions
from jointnet.model import JointModel
from jointnet.model.description import STAGES
from jointnet.recognize import Tokenizer
from jointnet.simulate.settings import MAX_TALKERS
from jointnet.train.average import CheckpointAverage
from jointnet.train.checkpoint import CHECKPOINT_FORMAT, read_checkpoint, restore_model
from jointnet.train.config import Config
from jointnet.train.config_loader import ConfigSource, resolve_config
from jointnet.train.data_module import leave_inference_mode
from jointnet.train.gradients import measure_gradients
from jointnet.train.model_init import build_model
from jointnet.train.objective import Objective
from jointnet.train.optimizer import MuonAdamW, is_hidden_matrix
from jointnet.train.regions import convert_to_regions
from jointnet.train.schedule import TrapezoidLR
from jointnet.train.step_log import BatchLosses, StepLog
from jointnet.utils.errors import UserError

Terms = dict[str, tuple[Tensor, Tensor]]
"""By loss term, the summed loss and the label count of each example."""


class _AttachParameters(torch.autograd.Function):
    """The identity on a loss, with graph edges to parameters that carry no gradient and launch no kernel.

    DDP's hooks then fire for every parameter, whichever terms a batch has labels for, without a search of the graph.
    """

    @staticmethod
    def forward(context: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(context: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return grad_loss, *[None] * (len(context.needs_input_grad) - 1)


class JointModule(LightningModule):
    """A `JointModel` with its losses, optimizer, learning rate schedule and metrics, for any Trainer.

    Args:
        config: A shipped config's name, a YAML file, a list of those to merge, or a mapping.
        overrides: Values by dotted key, such as ``{"optimizer.lr": 1e-3}``.
        model: The model to train. By default it is built from the config, with a tokenizer trained on its data.
        validation_loss: Whether validation also computes ``valid/loss``, at the cost of a second forward pass.
    """

    def __init__(
        self,
        config: ConfigSource,
        overrides: dict[str, Any] | None = None,
        model: JointModel | None = None,
        validation_loss: bool = True,
    ) -> None:
        super().__init__()
        config = resolve_config(config, overrides)
        if model is None:
            torch.manual_seed(config.seed)
            explicit_options = [(key, json.dumps(value, default=str)) for key, value in (overrides or {}).items()]
            model = build_model(config, Corpus(config.data).get_clips("train"), explicit_options)
        self.model = model
        self.config: Config = config.model_copy(update={"model": model.description})
        # Without `plugins`, because loading a checkpoint must not import the files that it names.
        self.save_hyperparameters({"config": self.config.model_dump(mode="json", exclude={"plugins"})})
        self.objective = Objective(model, config.loss)
        self.validation_loss = validation_loss
        self.mean_losses: dict[str, float] = {}
        """By term, the mean loss of the last logging interval."""
        self.metrics: dict[str, float] = {}
        """The metrics of the last validation or test that have a value."""
        self._step_count: int = config.trainer["max_steps"]
        self._step_log = StepLog()
        self._gradient_statistics: dict[str, float] = {}
        self._gradient_norms: list[tuple[list[nn.Parameter], Tensor]] = []
        self._scores: list[tuple[tuple[Any, ...], list[Score], dict[str, list[float]]]] = []
        self._training_search: Any = None
        for name, stage in self.get_stages().items():
            if getattr(config.stages, name).frozen:
                stage.requires_grad_(False)
        self.train()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **kwargs: Any
    ) -> Self:
        """Restore the module from the checkpoint alone, without its training data and without unpickling code."""
        checkpoint = read_checkpoint(Path(checkpoint_path))
        model = restore_model(checkpoint, Path(checkpoint_path))
        if cls.CHECKPOINT_HYPER_PARAMS_KEY not in checkpoint:
            kwargs.setdefault("config", Config(model=model.description))
        elif "config" not in kwargs:
            kwargs["config"] = checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY]["config"] | {"plugins": []}
        kwargs |= {"model": model, "weights_only": True}
        return super().load_from_checkpoint(checkpoint_path, map_location, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def get_stages(self) -> dict[str, nn.Module]:
        return {name: stage for name in STAGES if (stage := getattr(self.model, name)) is not None}

    def get_trainable_parameters(self) -> dict[str, list[nn.Parameter]]:
        """Return them by stage, for the stages that have any."""
        return {
            name: parameters
            for name, stage in self.get_stages().items()
            if (parameters := [parameter for parameter in stage.parameters() if parameter.requires_grad])
        }

    def train(self, mode: bool = True) -> Self:
        """A frozen stage stays in evaluation mode."""
        super().train(mode)
        for name, stage in self.get_stages().items():
            stage.train(mode and not getattr(self.config.stages, name).frozen)
        return self

    def configure_optimizers(self) -> Any:
        settings = self.config.optimizer
        groups = []
        for stage_name, stage in self.get_stages().items():
            lr = getattr(self.config.stages, stage_name).lr or min(settings.lr, getattr(stage, "max_lr", math.inf))
            by_update: dict[str, list[nn.Parameter]] = {"muon": [], "adamw": []}
            for name, parameter in stage.named_parameters():
                if parameter.requires_grad:
                    by_update[settings.name if is_hidden_matrix(name, parameter) else "adamw"].append(parameter)
            groups += [
                {"params": parameters, "lr": lr, "orthogonal": update == "muon", "name": f"{stage_name}/{update}"}
                for update, parameters in by_update.items()
                if parameters
            ]
        if not groups:
            raise UserError("model: no stage has weights to train. Add a learned stage, or unfreeze one in 'stages'.")
        optimizer = MuonAdamW(groups, settings.lr, settings.weight_decay)
        scheduler = TrapezoidLR(optimizer, self._step_count, settings.warmup, settings.cooldown)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        """Fit the schedules to the Trainer's duration. Earlier, asking for it would start the data loader before a
        checkpoint has restored its position."""
        step_count = self.trainer.estimated_stepping_batches
        is_bounded = 0 < step_count < math.inf
        self._step_count = int(step_count) if is_bounded else max(1, self.config.trainer["max_steps"])
        for scheduler_config in self.trainer.lr_scheduler_configs:
            if isinstance(scheduler := scheduler_config.scheduler, TrapezoidLR):
                scheduler.seek(self.global_step, self._step_count, self.config.optimizer.cooldown if is_bounded else 0)
        self._step_log.has_gradient_scaler = self._get_gradient_scaler() is not None

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        # Seeding each batch makes a resumed run draw the same random numbers as an uninterrupted one.
        self._seed(self.global_step, batch_idx % self.trainer.accumulate_grad_batches, self.global_rank)
        factors = self.config.compute_loss_factors(self.global_step / self._step_count)
        weights = {name: weight * factors.get(name, 1) for name, weight in self.objective.weights.items()}
        self.objective.disabled_terms = {name for name, weight in weights.items() if not weight}
        with self._compile_step():
            terms = self._compute_terms(batch)
        weighted_losses = self._weight_terms(terms, weights)
        total = sum(weighted_losses.values(), torch.zeros((), device=self.device))
        self._measure_gradients(weighted_losses)
        per_example = {name: losses.detach() for name, (losses, _) in terms.items()}
        means = {name: per_example[name].sum() / counts.sum() for name, (_, counts) in terms.items()}
        means["total"] = total.detach()
        self._step_log.add_batch(BatchLosses(batch.names, per_example, means))
        # For callbacks. The loggers receive the means of each logging interval from `_log_interval`.
        self.log_dict({f"loss/{name}": mean for name, mean in means.items()}, logger=False, batch_size=len(batch.names))
        return self._attach_parameters(total)

    def _compile_step(self) -> AbstractContextManager[None]:
        """A compiled backward pass frees its buffers, so a step with gradient diagnostics runs in eager mode.

        A CUDA graph overwrites the gradients of its previous replay, which accumulation and DDP's buckets still read.
        """
        if not self.config.compile or self._is_gradient_measurement_due():
            return nullcontext()
        has_one_batch_per_step = self.trainer.accumulate_grad_batches == 1 and self.trainer.world_size == 1
        return compile_regions(use_cuda_graphs=self.device.type == "cuda" and has_one_batch_per_step)

    def _seed(self, *position: int) -> None:
        torch.manual_seed(int(np.random.SeedSequence([self.config.seed, *position]).generate_state(1)[0]))

    def _compute_terms(self, batch: Batch) -> Terms:
        return self.objective(batch if self.config.regions is None else convert_to_regions(batch, self.config.regions))

    def _weight_terms(self, terms: Terms, weights: Mapping[str, float]) -> dict[str, Tensor]:
        """Normalize each term by its label count on all ranks, given that DDP averages the ranks' gradients."""
        zero = torch.zeros((), device=self.device)
        counts = torch.stack([terms[name][1].sum().float() if name in terms else zero for name in weights])
        mean_counts = self.trainer.strategy.reduce(counts, reduce_op="mean").clamp(min=1 / self.trainer.world_size)
        return {
            name: weight * terms[name][0].sum() / mean_count
            for (name, weight), mean_count in zip(weights.items(), mean_counts, strict=True)
            if name in terms
        }

    def _is_gradient_measurement_due(self) -> bool:
        interval = self.config.gradients
        return interval is not None and (self.global_step == 0 or (self.global_step + 1) % interval == 0)

    def _measure_gradients(self, weighted_losses: Mapping[str, Tensor]) -> None:
        if self._is_gradient_measurement_due() and self.global_rank == 0 and not self._gradient_statistics:
            self._gradient_statistics = measure_gradients(weighted_losses, self.get_trainable_parameters())

    def _attach_parameters(self, total: Tensor) -> Tensor:
        parameters = (parameter for parameter in self.parameters() if parameter.requires_grad)
        if not total.requires_grad:  # No label of this batch reaches a trainable stage.
            total = total + 0 * next(parameters).sum()
        wrapper = self.trainer.model
        if isinstance(wrapper, DistributedDataParallel) and not wrapper.find_unused_parameters:
            return _AttachParameters.apply(total, *parameters)
        return total

    def _get_gradient_scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Skip the step if a gradient is not finite. All ranks hold the same gradients, so they decide alike."""
        skips_on_device = getattr(optimizer, "_step_supports_amp_scaling", False)
        scaler = self._get_gradient_scaler()
        if scaler is not None and skips_on_device:  # Lightning leaves this to such an optimizer, too late for clipping.
            scaler.unscale_(optimizer)
        self._gradient_norms = [
            (parameters, nn.utils.get_total_norm(gradients, foreach=True))
            for parameters in self.get_trainable_parameters().values()
            if (gradients := [parameter.grad for parameter in parameters if parameter.grad is not None])
        ]
        is_skipped = ~torch.stack([norm for _, norm in self._gradient_norms]).isfinite().all()
        if skips_on_device:
            optimizer.found_inf = is_skipped.float()  # type: ignore[attr-defined]
        elif is_skipped:
            optimizer.zero_grad()
        self._step_log.end_step(self.global_step + 1, is_skipped)
        self._log_interval(self.global_step + 1, optimizer)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip each stage's gradient norm to `optimizer.clip`, unless the Trainer has a `gradient_clip_val`."""
        if gradient_clip_val is None:
            for parameters, norm in self._gradient_norms:
                nn.utils.clip_grads_with_norm_(parameters, self.config.optimizer.clip, norm, foreach=True)
        elif gradient_clip_val > 0:
            # `clip_gradients` refuses optimizers that support a gradient scaler, even after unscaling.
            if gradient_clip_algorithm == "value":
                self.trainer.precision_plugin.clip_grad_by_value(optimizer, gradient_clip_val)
            else:
                self.trainer.precision_plugin.clip_grad_by_norm(optimizer, gradient_clip_val)

    def _log_interval(self, step: int, optimizer: Optimizer) -> None:
        """Send any gradient statistics to the loggers, and at a logging interval or the last step the mean losses."""
        if statistics := self._gradient_statistics:
            self._send_to_loggers({name: value for name, value in statistics.items() if math.isfinite(value)}, step)
            self._gradient_statistics = {}
        interval = self.trainer.log_every_n_steps or self.config.trainer["log_every_n_steps"]  # type: ignore[attr-defined]
        if step % interval and step != self._step_count:
            return
        self.mean_losses = self._step_log.pop_mean_losses()
        losses = {f"loss/{name}": value for name, value in self.mean_losses.items()}
        self._send_to_loggers(
            {"lr": optimizer.param_groups[-1]["lr"], **losses, "left_out": self.objective.excluded_text_count}, step
        )
        if "total" in self.mean_losses:  # On the host, because a progress bar reads its values at every step.
            self.log("loss", torch.tensor(self.mean_losses["total"]), prog_bar=True, logger=False)

    def _send_to_loggers(self, values: dict[str, float], step: int) -> None:
        if self.trainer.is_global_zero:
            for logger in self.loggers:
                logger.log_metrics(values, step)
                logger.save()

    def on_validation_start(self) -> None:
        self._scores = []

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        with leave_inference_mode():
            self._score_batch(batch, self._sum_validation_losses(batch, batch_idx) if self.validation_loss else {})

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("valid")
        if self.trainer.state.fn == "fit":  # Lightning would log one step before that of the losses.
            self.log("step", float(self.global_step), sync_dist=True)

    def on_test_start(self) -> None:
        self._scores = []
        self._apply_search()

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        with leave_inference_mode():
            self._score_batch(batch, {})

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def on_test_end(self) -> None:
        self._restore_search()

    def on_predict_start(self) -> None:
        self._apply_search()

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> list[dict[str, Any]]:
        """Return per example its `name` and its `talkers`, each with `azimuth` in degrees, `words` and `waveform`."""
        with leave_inference_mode():
            output = run_model(self.model, batch)
            texts = decode_streams(self.model, output.encoded)
            scores = score_output(batch, output, texts, is_blind=is_blind_separator(self.model))
        predictions = []
        for score, streams, length in zip(scores, output.streams.waveform, batch.lengths.tolist(), strict=True):
            talkers = [
                {"azimuth": azimuth, "words": words, "waveform": streams[index, :length]}
                for (azimuth, words), index in zip(score.hypotheses, score.stream_indices, strict=True)
            ]
            predictions.append({"name": score.name, "talkers": talkers})
        return predictions

    def on_predict_end(self) -> None:
        self._restore_search()

    def _apply_search(self) -> None:
        if self.model.recognizer is not None:
            self._training_search = self.model.recognizer.search
            self.model.recognizer.search = self.config.search

    def _restore_search(self) -> None:
        if self.model.recognizer is not None:
            self.model.recognizer.search = self._training_search

    def _sum_validation_losses(self, batch: Batch, batch_index: int) -> dict[str, list[float]]:
        """Return [loss sum, label count] by term, without the loss schedule, so that steps are comparable."""
        slot_count = self.model.localizer.talkers if self.model.localizer else MAX_TALKERS
        if batch.labels.azimuth.shape[1] > slot_count:
            return {}
        left_out_count = self.objective.excluded_text_count
        self.objective.disabled_terms = set()
        with torch.random.fork_rng(devices=[]):
            self._seed(batch_index)
            terms = self._compute_terms(batch)
        self.objective.excluded_text_count = left_out_count
        return {name: [float(losses.sum()), float(counts.sum())] for name, (losses, counts) in terms.items()}

    def _score_batch(self, batch: Batch, loss_sums: dict[str, list[float]]) -> None:
        scores = score_batch(self.model, batch, normalizer=self.config.normalizer)
        self._scores.append(((*batch.names, *batch.lengths.tolist()), scores, loss_sums))

    def _log_metrics(self, split: str) -> None:
        """Pool the scores of all ranks. A batch that a sampler has repeated on a later rank counts once."""
        by_rank: list[Any] = [self._scores] * self.trainer.world_size
        if self.trainer.world_size > 1:
            dist.all_gather_object(by_rank, self._scores)
        records: list[Any] = []
        for rank_records in by_rank:
            seen_keys = {key for key, _, _ in records}
            records += [record for record in rank_records if record[0] not in seen_keys]
        summary = summarize_scores([score for _, scores, _ in records for score in scores])
        self.metrics = {name: summary[name] for name in METRICS if summary[name] is not None}
        for name, weight in self.objective.weights.items():
            loss_sum, label_count = np.sum([sums.get(name, [0, 0]) for _, _, sums in records], axis=0)
            if label_count:
                self.metrics["loss"] = self.metrics.get("loss", 0) + float(weight * loss_sum / label_count)
        self.log_dict({f"{split}/{name}": float(value) for name, value in self.metrics.items()}, sync_dist=True)
        self._scores = []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        tokenizer = self.model.tokenizer
        checkpoint["jointnet"] = {
            "format": CHECKPOINT_FORMAT,
            "model": self.model.serialize_description(),
            "tokenizer": None if tokenizer is None else tokenizer.serialized,
            "left_out": self.objective.excluded_text_count,
            "step_log": self._step_log.state_dict(),
            "average": CheckpointAverage(1).state,
        } | checkpoint.get("jointnet", {})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint["jointnet"]
        tokenizer = self.model.tokenizer
        if tokenizer is not None and stored["tokenizer"] and Tokenizer(stored["tokenizer"]).pieces != tokenizer.pieces:
            raise UserError(
                "ckpt_path: the checkpoint has another vocabulary than this module, whose data or tokens differ. "
                "Create the module with JointModule.load_from_checkpoint."
            )
        self.objective.excluded_text_count = stored["left_out"]
        if "step_log" in stored:
            self._step_log.load_state_dict(stored["step_log"])
