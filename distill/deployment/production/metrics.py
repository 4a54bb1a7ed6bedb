"""The Prometheus metrics of `serve`. No label value comes from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from distill.deployment.production.frames import Result
from distill.inference.detector import Detector
from distill.inference.drift import DriftMonitor
from distill.inference.prediction import INPUT_FAULTS
from shards.errors import UserError

LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64)
RELATIVE_SCORE_BUCKETS = (0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 4)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("distill_requests", "Responses of /predict.", ["status"], registry=registry)
        self.latency = Histogram(
            "distill_request_seconds", "Time to a verdict.", buckets=LATENCY_BUCKETS, registry=registry
        )
        self.pending_requests = Gauge("distill_pending_requests", "Requests without a response.", registry=registry)
        self.batch_size = Histogram(
            "distill_batch_size", "Requests that were scored together.", buckets=BATCH_SIZE_BUCKETS, registry=registry
        )
        self.model_switches = Counter("distill_model_switches", "Models loaded after the first.", registry=registry)
        self.reload_error = Gauge("distill_reload_error", "1 while the model's file is unusable.", registry=registry)
        self._model = Info("distill_model", "The model in use.", registry=registry)
        self._verdicts = Counter("distill_predictions", "Rows of the log.", ["verdict", "category"], registry=registry)
        self._input_faults = Counter("distill_input_faults", "Failed input checks.", ["fault"], registry=registry)
        self._drift = Gauge(
            "distill_drift", "1 while the scores of passed parts drift.", ["category"], registry=registry
        )
        self._relative_score = Histogram(
            "distill_relative_score", "Score / threshold.", buckets=RELATIVE_SCORE_BUCKETS, registry=registry
        )
        # A series must exist at 0 for `rate` to include its first increment.
        self._verdicts.labels("error", "")
        for fault in INPUT_FAULTS:
            self._input_faults.labels(fault)

    def set_model(self, detector: Detector) -> None:
        self._model.info({"model_id": detector.model_id, "calibration_id": detector.calibration_id})
        self._drift.clear()
        for category, _ in detector.metadata.calibration.list_calibrations():
            self._drift.labels(category or "")
            for verdict in ("good", "defect"):
                self._verdicts.labels(verdict, category or "")

    def add_result(self, result: Result, drift_monitor: DriftMonitor) -> None:
        if isinstance(result, UserError):
            self._verdicts.labels("error", "").inc()
            return
        self._verdicts.labels(result.verdict, result.category or "").inc()
        self._drift.labels(result.category or "").set(result.category in drift_monitor.warnings)
        if result.threshold > 0:
            self._relative_score.observe(result.score / result.threshold)
        for fault in result.input_faults:
            self._input_faults.labels(fault).inc()
